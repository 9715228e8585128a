import ast
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

import avalanche_sd
from avalanche_sd import InputError, SpaceDecoupling
from avalanche_sd.cli import main
from avalanche_sd.experiments.running import progress
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.registry import EXTENSIONS
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.lr_schedule import Schedule
from tests.support.data_copies import truncate, write_cifar_pickles, write_mnist
from tests.support.own_parts import SOURCE
from tests.support.runs import QUICK, curves_in, results_in

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_the_demonstration_shows_naive_forgetting_and_projection_not(tmp_path, capsys):
    assert main(["run", "--out", "demo"]) == 0
    table = capsys.readouterr().out
    naive, *projecting = (results_in(tmp_path / "demo" / m) for m in ("naive", "gpm", "gpm-sd"))

    assert naive["bwt"] < -10
    for result in projecting:
        assert result["bwt"] > -3
        assert result["acc"] > naive["acc"] + 5
    for title, result in zip(("Naive", "GPM", "GPM+SD"), (naive, *projecting), strict=True):
        assert [title, f"{result['acc']:.1f}"] in [line.split()[:2] for line in table.splitlines()]
    assert "reconstruction" in table


def test_results_and_charts_follow_from_the_accuracy_matrix(tmp_path, device):
    assert main(["run", "digits/gpm-sd", "--out", "out", *QUICK, f"--device={device}"]) == 0
    results, curves = results_in(tmp_path / "out"), curves_in(tmp_path / "out")
    matrix = results["accuracy_matrix"]

    assert [len(row) for row in matrix] == [1, 2, 3]
    assert results["acc"] == pytest.approx(fmean(matrix[-1]))
    assert results["bwt"] == pytest.approx(fmean(matrix[-1][t] - matrix[t][t] for t in (0, 1)))
    means = [(task + 1, pytest.approx(fmean(row))) for task, row in enumerate(matrix)]
    assert curves["accuracy/ACC"] == means
    assert curves["accuracy_by_task/02"] == [(3, pytest.approx(matrix[2][2]))]
    assert curves["dim_R_hat/fc2"][-1] == (3, results["dimensions"][-1]["fc2"]["R_hat"])


def test_a_runs_own_config_repeats_it_and_another_seed_does_not(tmp_path):
    main(["run", "digits/gpm", "--out", "a", *QUICK])
    main(["run", "a/run.yaml", "--out", "b", "--device=cpu"])
    main(["run", "a/run.yaml", "--out", "c", "--device=cpu", "seed=1"])
    first, again, other = (results_in(tmp_path / name)["accuracy_matrix"] for name in "abc")
    assert first == again != other


@pytest.mark.parametrize(
    ("preset", "write", "layers"),
    [
        (
            "cifar100-10-short/gpm-sd",
            write_cifar_pickles,
            ["conv1", "conv2", "conv3", "fc1", "fc2"],
        ),
        ("pmnist/gpm-sd", write_mnist, ["fc1", "fc2", "fc3"]),
    ],
)
def test_presets_train_on_files(preset, write, layers, tmp_path, capsys):
    data = write(tmp_path / "data")
    assert main(["run", preset, "--data", str(data), "--out", "out", *QUICK]) == 0
    assert list(results_in(tmp_path / "out")["dimensions"][-1]) == layers
    assert "warning: This copy of" in capsys.readouterr().err


def test_a_finished_run_is_not_trained_again_and_other_settings_get_their_own_folder(
    tmp_path, capsys
):
    main(["run", "digits/naive", *QUICK])
    first = capsys.readouterr()
    main(["run", "digits/naive", *QUICK])
    assert capsys.readouterr() == (first.out, "")
    main(["run", "digits/naive", *QUICK, "train.lr=0.05"])
    assert len(list(tmp_path.glob("runs/digits/naive/*/results.json"))) == 2


def test_a_log_file_gets_plain_lines_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    main(["run", "digits/naive", *QUICK])
    log = capsys.readouterr().err
    assert log.startswith("naive, task 1 of 3: epoch 1 of 1 (00:")
    assert "\r" not in log


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_time_left_is_an_upper_limit_until_a_task_has_had_the_chance_to_stop_early(
    is_terminal, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    main(["run", "digits/naive", *QUICK, "train.schedule=plateau"])
    lines = [line for line in capsys.readouterr().err.splitlines() if " left" in line]
    first, later = ([line for line in lines if f"task {task} of" in line] for task in (1, 2))
    assert "at most" in first[0]
    assert later
    assert not any("at most" in line for line in later)


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["run", "digits/naive", *QUICK])
    assert any(
        "task 3 of 3  67%|" in redraw and redraw.rstrip().endswith(" left")
        for redraw in capsys.readouterr().err.split("\r")
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rnu", "Did you mean 'run'?"),
        ("run digits/gmp-sd", "Did you mean 'digits/gpm-sd'?"),
        ("run missing.yaml", "neither a preset nor a file"),
        ("run digits/gpm train.epoch=3", "train.epoch: unknown key. Did you mean 'epochs'?"),
        ("run digits/gpm lr=0.1", "Did you mean 'train.lr'?"),
        ("run digits/gpm method.treshold=0.9", "Did you mean 'threshold'?"),
        ("run digits/gpm-sd method.decoupling.min_cos=0.9", "Did you mean 'min_cosine'?"),
        ("run digits/gpm method.name=gmp", "Did you mean 'gpm'?"),
        ("run digits/gpm method.threshold.fc9=0.9", "no layer matches 'fc9'"),
        ("run digits/gpm method.threshold=1.5", "method.threshold: should be less than or equal"),
        ("run digits/gpm-sd method.decoupling.stability_epsilon=5", "at most 1"),
        ("run digits/gpm train.lr=-1", "train.lr: should be greater than 0"),
        ("run digits/gpm train.lr=.nan", "train.lr: should be a finite number"),
        ("run digits/gpm train.epochs=1.5", "train.epochs: should be a valid integer"),
        ("run digits/gpm seed=-1", "seed: should be greater than or equal to 0"),
        ("run digits/gpm train=3", "train: should be a section"),
        ("run digits/gpm seed", "should be key=value"),
        ("run digits/gpm benchmark.first_tasks=6", "at most benchmark.tasks"),
        ("run digits/gpm model.name=alexnet", "model.hidden: unknown key"),
        ("run cifar100-10/adns model.name=alexnet benchmark.name=tinyimagenet", "cannot take tiny"),
        ("run digits/gpm seed=#1", "has no value"),
        ("run miniimagenet-20/gpm", "Pass your copy with --data:"),
        ("run digits/gpm --device cuda:99", "this machine has no 'cuda:99'"),
        ("run method.threshold=0.9", "name its preset"),
        ("run cifar100-10/gpm benchmark.validation=0", "need validation data"),
        ("run cifar100-10/gpm benchmark.tasks=7", "Choose from: 1, 2, 4, 5, 10"),
        ("run cifar100-10/gpm train.batch_size=1", "at least 2"),
        ("run cifar100-10/gpm --data nowhere", "nowhere does not exist"),
        ("run pmnist/gpm --data .", "Found no MNIST"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(words, message, tmp_path, capsys):
    assert main(words.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert len(output.err.splitlines()) == 1
    assert not output.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["run digits/gpm", "compare digits", "compare digits --grid"])
@pytest.mark.parametrize(
    "override",
    [
        "seed=" + "[" * 600,
        "seed=&a [*a]",
        "a." * 5000 + "a=1",
        "plugins=[{name: a.B, arguments: {a: " + "[" * 260 + "]" * 260 + "}}]",
    ],
    ids=["brackets", "alias", "key", "arguments"],
)
def test_an_override_that_nests_too_deeply_exits_2(command, override, tmp_path, capsys):
    assert main([*command.split(), override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "nests too deeply" in line
    assert len(line) < 300
    assert not list(tmp_path.iterdir())


CLASS_INCREMENTAL = f"""
{SOURCE.replace("True, seed=seed, class_ids_from_zero_in_each_exp=True", "False, seed=seed")}
def Plain(): return torch.nn.Linear(12, 6)
def Normed(): return torch.nn.Sequential(Plain(), torch.nn.BatchNorm1d(6))
"""


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("model.name=mine.py:Normed", "with classifier.head, or train without the classifier: set"),
        ("classifier.head=nowhere", "classifier.head: the model has no module"),
        ("train.keep=best", 'train.keep="best" need validation data. Give the benchmark a stream'),
    ],
)
def test_an_error_from_the_library_names_the_commands_remedy(override, remedy, capsys):
    Path("mine.py").write_text(CLASS_INCREMENTAL)
    words = ["benchmark={name: 'mine.py:blobs', arguments: {noise: 0.1}}", "train.epochs=1"]
    assert main(["run", "digits/naive", *words, "model.name=mine.py:Plain", override]) == 2
    assert remedy in capsys.readouterr().err
    with pytest.raises(InputError, match=r"keep='best' need .* Pass validation="):
        TrainingProtocol(keep="best")  # after the command, messages are for Python again


def test_no_message_of_the_library_spells_a_config_key_for_python_alone():
    """A setting that has a key goes through ``errors.setting`` or ``errors.remedy``."""
    kinds = [*METHODS.values(), *EXTENSIONS.values(), SpaceDecoupling, Schedule, ClassifierSettings]
    keys = {key for kind in kinds for key in kind.model_fields} | {"class_incremental", "data"}
    spelt = re.compile(rf"(?<![\w.])({'|'.join(keys)})=")
    # These are raised only where a program builds the strategy or writes the loop.
    for_programs = ["Resume with save_checkpoint", "Train from the start", "needs begin_task"]

    def texts(node):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif not (isinstance(node, ast.keyword) and node.arg == "python"):
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            for child in () if is_docstring else ast.iter_child_nodes(node):
                yield from texts(child)

    files = Path(avalanche_sd.__file__).parent.rglob("*.py")
    found = [text for file in files for text in texts(ast.parse(file.read_bytes()))]
    assert all(any(part in text for text in found) for part in for_programs)
    assert [t for t in found if spelt.search(t) and not any(p in t for p in for_programs)] == []


def test_a_truncated_data_file_exits_2(tmp_path, capsys):
    truncate(write_mnist(tmp_path / "data") / "train-images-idx3-ubyte")
    assert main(["run", "pmnist/gpm", "--data", "data"]) == 2
    assert "train-images-idx3-ubyte is truncated" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_divergence_stops_the_run_and_leaves_no_results(tmp_path, capsys):
    assert main(["run", "digits/gpm", "--out", "out", "train.lr=1e6"]) == 1
    assert "Training diverged in epoch 1 of task 1" in capsys.readouterr().err
    assert not (tmp_path / "out" / "results.json").exists()


@pytest.mark.parametrize(("word", "shown"), [("list", "pmnist-short/gpm-sd"), ("--help", "usage:")])
def test_list_and_help_do_not_import_torch(word, shown):
    command = [sys.executable, "-X", "importtime", "-m", "avalanche_sd", word]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
