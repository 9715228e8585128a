"""Planning a comparison, and running it here and through Slurm."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from avalanche_sd import InputError
from avalanche_sd.cli import main
from avalanche_sd.experiments.comparing import local, slurm
from avalanche_sd.experiments.comparing.job import Job
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.presets import benchmarks, presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import catalog
from avalanche_sd.experiments.running.folder import RunFolder
from tests.support.runs import QUICK, results_in
from tests.support.training import assert_equal_weights

pytestmark = pytest.mark.usefixtures("empty_folder", "blank_figures")


def planned(benchmark, methods, seeds="0", grid=(), overrides=()):
    return plan(Request(benchmark, methods.split(","), seeds.split(","), grid, overrides))


def test_a_setting_goes_to_the_methods_that_have_it():
    grid = ["method.threshold=0.9,0.99", "method.decoupling.min_cosine=0.9", "train.lr=1e-2"]
    runs = planned("digits", "ewc,gpm,gpm-sd,gpm", "3-4,3", grid, ["method.ewc_lambda=7"])
    assert len(runs) == 2 * (1 + 2 + 2)
    assert runs["ewc/train.lr=0.01/seed4"].method.ewc_lambda == 7
    plain = runs["gpm/method.threshold=0.99/train.lr=0.01/seed3"]
    assert (plain.method.threshold, plain.method.decoupling, plain.seed) == (0.99, None, 3)
    assert {c.method.decoupling.min_cosine for n, c in runs.items() if "-sd" in n} == {0.9}


def test_a_method_alone_gets_its_preset():
    pattern = "cifar100-10(-short|-vit)?/(naive|sgp|trgp-sd|agem|adns|inflora|best)"
    for preset in (name for name in presets() if re.match(pattern, name)):
        expected, (benchmark, method) = Config(**documents.load(preset)), preset.split("/")
        assert list(planned(benchmark, method).values()) == [expected]


def test_a_config_keeps_the_optimizer_of_a_preset_that_was_tuned_for_its_method():
    (config,) = planned_from("extends: cifar100-10-short/best", "trgp-sd")
    assert config == Config(**documents.load("cifar100-10-short/best"))
    assert config.train.optimizer == "adam"


@pytest.mark.parametrize(
    ("methods", "network", "optimizer"),
    [("ewc,gpm,adns", "alexnet", "sgd"), ("ewc,adns,gpm", "preact-resnet18", "adam")],
)
def test_all_methods_get_the_same_data_network_and_weights(methods, network, optimizer, capsys):
    first, *others = planned("cifar100-10-short", methods, "5").values()
    assert (first.model.name, first.train.optimizer) == (network, optimizer)
    assert f"{methods.split(',')[2]} gets the data and network" in capsys.readouterr().err
    for other in others:
        assert (other.benchmark, other.model, other.seed) == (first.benchmark, first.model, 5)
        assert_equal_weights(*(catalog.build_model(c, c.benchmark.facts) for c in (first, other)))


def test_files_and_import_paths_as_benchmark_and_methods():
    Path("base.yaml").write_text("extends: digits/gpm\nmethod: {threshold: 0.5}\ntrain: {lr: 7}")
    Path("soft.yaml").write_text("method: {name: sgp, alpha: 2}")
    runs = planned("base.yaml", "gpm-sd,trgp,soft.yaml,avalanche.training:LFL")
    with_sd, trgp, soft, imported = runs.values()
    assert {config.train.lr for config in runs.values()} == {7}
    assert (with_sd.method.variant, with_sd.method.threshold) == ("gpm-sd", 0.5)
    assert (trgp.method.threshold, soft.method.alpha, imported.method.variant) == (0.5, 2, "LFL")


def planned_from(text, methods, *overrides):
    Path("mine.yaml").write_text(text)
    return list(planned("mine.yaml", methods, overrides=overrides).values())


def test_every_setting_of_a_config_goes_to_each_method_that_has_it():
    Path("own.py").write_text("from avalanche_sd.methods import *\nclass Own(SGPMethod): pass")
    Path("file.yaml").write_text("extends: digits/trgp\nmethod: {samples: 7}")
    text = """
    extends: digits/gpm-sd
    train: {epochs: 2}
    method: {threshold: 0.8, samples: 50, exclude: 3, extensions: flat-minima,
             decoupling: {min_cosine: 0.9}}
    """
    runs = planned_from(text, "naive,gpm,sgp,trgp-sd,inflora,adns-sd,own.py:Own-sd,file.yaml")
    assert {config.train.epochs for config in runs} == {2}
    methods = [config.method for config in runs[1:]]
    assert [each.samples for each in methods] == [50] * 6 + [7]
    assert {(*each.exclude, each.extensions[0].name) for each in methods} == {("3", "flat-minima")}
    assert {each.threshold for each in methods if each.name != "adns"} == {0.8}
    tolerances = [each.decoupling and each.decoupling.min_cosine for each in methods[:6]]
    assert tolerances == [None, None, 0.9, None, 0.9, 0.9]


def test_ones_own_method_keeps_the_distillation_of_the_config():
    Path("own.py").write_text("from avalanche_sd.methods import *\nclass Own(GPMMethod): pass")
    Path("base.yaml").write_text("extends: digits/gpm\nmethod: {lwf: {alpha: 7}}")
    assert documents.load("base.yaml", ["method.name=own.py:Own"])["method"]["lwf"] == {"alpha": 7}


def test_a_key_is_carried_only_where_it_means_the_same():
    sgp, mas, lwf = planned_from("extends: digits/sgp\nmethod: {alpha: 7}", "sgp-sd,mas,lwf")
    assert (sgp.method.alpha, mas.method.alpha, lwf.method.alpha) == (7, 0.5, 1)
    (gem,) = planned_from("extends: digits/agem\nmethod: {patterns_per_experience: 9}", "gem")
    assert gem.method.patterns_per_experience == 9
    text = "extends: digits/naive\nmethod: {name: 'avalanche.training:EWC', arguments: {mode: a}}"
    ewc, lfl = planned_from(text, "avalanche.training:EWC,avalanche.training:LFL")
    assert (ewc.method.arguments, lfl.method.arguments) == ({"mode": "a"}, {})


def test_a_setting_that_no_method_has_is_never_dropped():
    with pytest.raises(InputError, match=r"no method has method\.treshold.*'threshold'"):
        planned_from("extends: digits/gpm\nmethod: {treshold: 0.5}", "sgp")


@pytest.mark.parametrize(
    ("preset", "method"), [("gpm", "adam-nscl"), ("naive", "adns"), ("adns", "trgp-sd")]
)
def test_a_method_gets_the_optimizer_and_the_rates_that_it_was_made_for(preset, method, capsys):
    (config,) = planned_from(f"extends: digits/{preset}\ntrain: {{epochs: 2}}", method)
    assert config == Config(**documents.load(f"digits/{method}", ["train.epochs=2"]))
    assert f"{method} trains with {config.train.optimizer}" in capsys.readouterr().err


def test_a_method_without_a_preset_gets_its_optimizer_too():
    Path("null.yaml").write_text("method: {name: adam-nscl}")
    runs = planned("pmnist", "gpm,inflora,null.yaml").values()
    assert [config.train.optimizer for config in runs] == ["sgd", "adam", "adam"]
    text = "benchmark: {name: digits, tasks: 2}\nmodel: {name: mlp}\n"
    runs = planned_from(text + "train: {epochs: 1, lr: 0.02, momentum: 0.9}", "ewc,gpm,adns")
    found = [(each.train.optimizer, each.train.momentum, each.train.lr) for each in runs]
    assert found == [("sgd", 0.9, 0.02), ("sgd", 0.9, 0.02), ("adam", 0, 0.02)]


@pytest.mark.parametrize("benchmark", benchmarks())
def test_a_null_space_method_gets_adam_on_every_benchmark(benchmark):
    _, config = planned(benchmark, "gpm,adam-nscl").values()
    assert (config.train.optimizer, config.train.momentum) == ("adam", 0)


def test_only_naive_gets_the_rate_at_which_it_hardly_learns():
    naive, *others = planned("cifar100-10-cold-short", "naive,ewc,replay,der,sgp").values()
    assert all((each.train.later_lr or each.train.lr) > naive.train.later_lr for each in others)


def test_the_methods_that_keep_examples_share_one_key_for_their_number():
    runs = planned("cifar100-10-cold-short", "replay,der,icarl", overrides=["method.mem_size=200"])
    assert [config.method.mem_size for config in runs.values()] == [200] * 3


@pytest.mark.parametrize(
    ("text", "overrides"), [("train: {optimizer: sgd}", []), ("", ["train.optimizer=sgd"])]
)
def test_the_optimizer_that_the_user_chose_stays(text, overrides):
    (config,) = planned_from(f"extends: digits/gpm\n{text}", "adam-nscl", *overrides)
    assert (config.train.optimizer, config.train.lr) == ("sgd", 0.1)


def test_any_value_gets_a_folder_of_its_own_inside_out():
    runs = planned("digits", "gpm", grid=["method.include=../x, a/b, a b, A_b, a_b, [fc1, fc2]"])
    assert len({name.lower() for name in runs}) == 6
    assert {len(Path(name).parts) for name in runs} == {3}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("digit", "Did you mean 'digits'?"),
        ("digits --methods gpm,ecw", "Did you mean 'ewc'?"),
        ("digits --methods ,", "each need one or more"),
        ("digits --seeds 3-1", "a range like 0-4"),
        ("digits --seeds 0-4000000000", "more than 10,000 runs"),
        ("digits " + " ".join(f"--grid a{n}=1,2,3" for n in range(40)), "more than 10,000 runs"),
        ("digits --grid train.lr=0.1,-1", "naive/train.lr=-1: train.lr: should be greater than 0"),
        ("digits --methods gpm --grid method.treshold=1", "Did you mean 'threshold'?"),
        ("digits --methods gpm method.decoupling.min_cosine=0.9", "none of these methods has SD"),
        ("digits --methods gpm method.threshold.fc9=0.9", "no layer matches 'fc9'"),
        ("digits --grid train.lr=1 train.lr=2", "set train.lr once"),
        ("digits seed=1", "with --seeds"),
        ("digits --base gmp", "Did you mean 'gpm'?"),
        ("digits --jobs 0", "at least 1"),
        ("digits --device cuda:99", "no 'cuda:99'"),
        ("digits slurm.time=5", "a setting of --slurm"),
        ("cifar100-10-short --methods icarl --data .", "Set benchmark.scenario=class-incremental"),
        ("pmnist --data .", "Found no MNIST"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(words, message, capsys):
    assert main(["compare", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_killed_comparison_is_finished_by_a_rerun_though_one_run_fails(forking, capsys):
    words = ["compare", "digits", "--methods", "gpm", "--grid", "train.lr=0.1,0.05,1e6", *QUICK]
    words += ["--seeds", "0", "--out", "out", "--jobs", "1", "train.epochs=8"]
    first, last = (Path(f"out/gpm/train.lr={rate}/seed0") for rate in (0.1, 0.05))
    assert main(["run", "digits/gpm", *QUICK, "train.epochs=8", "--out", str(first)]) == 0
    with subprocess.Popen([sys.executable, "-m", "avalanche_sd", *words]) as process:
        while not (last / "checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    stamp = (first / "results.json").stat().st_mtime_ns

    assert main([*words, "--jobs", "2"]) == 1
    output = capsys.readouterr()
    assert "3, with 1 finished" in output.err
    assert "train.lr=1000000.0/seed0: failed. Last message: Training diverged" in output.err
    assert "1 of 3 runs failed" in output.err
    assert "Resuming after" in (last / "log.txt").read_text()
    assert "RuntimeWarning" not in (last / "log.txt").read_text()
    assert (first / "results.json").stat().st_mtime_ns == stamp
    with Path("out/report/table.csv").open() as file:
        *finished, failed = csv.DictReader(file)
    assert failed["Method"] == "gpm/train.lr=1000000.0/seed0"
    assert f"left out: {failed['Method']}." in output.out
    rows = {row["Method"]: float(row["ACC"]) for row in finished}
    expected = {"GPM (lr=0.1)": results_in(first)["acc"], "GPM (lr=0.05)": results_in(last)["acc"]}
    assert rows == pytest.approx(expected, abs=1e-4)

    assert main([*words, "train.batch_size=16"]) == 2
    assert "train.batch_size (32 there, 16 here)" in capsys.readouterr().err


def test_a_comparison_in_which_every_run_fails_says_so_in_its_tables(monkeypatch):
    monkeypatch.setattr(local, "run_all", lambda jobs, *_: iter(jobs))
    assert main(["compare", "digits", "--methods=naive", "--seeds=0-1", "--out=out"]) == 1
    for suffix in ("md", "csv", "tex"):
        text = Path(f"out/report/table.{suffix}").read_text()
        assert all(part in text for part in ("naive/seed0", "naive/seed1", "Failed"))


@pytest.mark.slow
def test_a_job_that_is_preempted_is_requeued_and_resumes(forking, monkeypatch):
    """Through submitit's local executor, which signals and requeues as Slurm does."""
    import submitit

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    config = Config(**documents.load("digits/gpm", ["train.epochs=15", "benchmark.first_tasks=2"]))
    job = Job("gpm", config, RunFolder(Path("out"), config), None)
    job.folder.write_config()
    executor = submitit.LocalExecutor("slurm", max_num_timeout=3)
    executor.update_parameters(timeout_min=5)
    submitted = executor.submit(slurm.Training(), job.arguments("cpu"))
    while not Path("out/checkpoint.pt").exists():
        assert not submitted.done(), submitted.stderr()
        time.sleep(0.005)
    psutil.Process(int(submitted.job_id)).children(recursive=True)[-1].send_signal(signal.SIGUSR2)
    submitted.result()
    assert "Resuming after" in job.folder.log_file.read_text()
    assert results_in("out")["epochs"] == [15, 15]


@pytest.mark.skipif(
    "AVALANCHE_SD_SLURM" not in os.environ, reason="set AVALANCHE_SD_SLURM to submit"
)
@pytest.mark.slow
def test_a_real_slurm(monkeypatch, capsys):
    assert shutil.which("sbatch")
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_POLLS", 1)
    words = [
        "compare",
        "digits",
        "--methods=naive,gpm",
        "--seeds=0",
        "--slurm",
        "--out=out",
        *QUICK,
    ]
    assert main([*words, "slurm.partition=nowhere"]) == 2
    assert "Slurm refused the jobs" in capsys.readouterr().err
    assert main([*words, "slurm.time=5"]) == 0
    assert results_in("out/gpm/seed0")["acc"] > results_in("out/naive/seed0")["acc"]
