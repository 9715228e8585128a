"""However a run is stopped, the same command ends it exactly as an unbroken one would."""

import errno
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from avalanche.training.plugins.clock import Clock
from torch.amp import GradScaler

from avalanche_sd.cli import main
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.running import classifying, progress
from avalanche_sd.experiments.running import epochs as epoch_saving
from avalanche_sd.experiments.running.folder import RunFolder
from avalanche_sd.experiments.running.locks import locked
from avalanche_sd.methods import METHODS
from avalanche_sd.plugins import mixed_precision
from avalanche_sd.utils.lr_schedule import Rate
from tests.support import runs
from tests.support.data_copies import truncate, write_cifar_pickles
from tests.support.runs import (
    assert_same_run,
    interrupt,
    results_in,
    save_every_epoch,
)

pytestmark = pytest.mark.usefixtures("empty_folder", "blank_figures")

VARIANTS = [f"{method}{suffix}" for method in METHODS for suffix in ("", "-sd")]
SAVING_EVERY_EPOCH = """
from avalanche_sd.cli import main
from avalanche_sd.experiments.running import epochs
epochs.seconds_until_save = lambda _: 0
raise SystemExit(main())
"""


def command(method, out, *more):
    """Return a run of three steps an epoch."""
    return runs.command(method, out, "benchmark.per_class={train: 28, valid: 4, test: 6}", *more)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*VARIANTS, *sorted(BASELINES.keys() - {"icarl"})])
def test_every_method_resumes_bit_for_bit(method, monkeypatch, capsys):
    """The last task is rebuilt from the second one's checkpoint, and then from an epoch's."""
    assert main(command(method, "whole")) == 0
    interrupt(monkeypatch, 3, 3)
    assert main(command(method, "parts")) == 130
    assert not Path("parts/results.json").exists()
    capsys.readouterr()
    assert main(command(method, "parts")) == 0
    place = "task 2" if method in ("si", "agem", "der") else "epoch 2 of task 3"
    assert f"Resuming after {place} of 3" in capsys.readouterr().err
    assert_same_run("whole", "parts")


def test_projected_steps_resume_bit_for_bit_without_their_rounding(monkeypatch):
    assert main(command("gpm", "whole", "train.weight_decay=1e-4")) == 0
    interrupt(monkeypatch, 2, 3)
    assert main(command("gpm", "parts", "train.weight_decay=1e-4")) == 130
    assert main(command("gpm", "parts", "train.weight_decay=1e-4")) == 0
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gpm-sd", "precision=bfloat16 momentum=0.9 clip=0.5 warmup=1.5 schedule=cosine"),
        ("trgp-sd", "precision=bfloat16 clip=0.5"),
        ("adam-nscl-sd", "precision=float16 optimizer=adamw weight_decay=0.1"),
        ("gpm", "precision=float16 warmup=2 schedule=plateau patience=1"),
        ("ewc", "precision=float16"),
    ],
)
def test_training_settings_resume_bit_for_bit(method, settings, monkeypatch):
    # The scale starts too high and doubles every few steps, so a lost scaler would skip others.
    scaler = partial(GradScaler, init_scale=2.0**24, growth_interval=4)
    monkeypatch.setattr(mixed_precision, "GradScaler", scaler)
    keys = [f"train.{setting}" for setting in settings.split()]
    assert main(command(method, "whole", *keys)) == 0
    for task, epoch in [(1, 2), (2, 1), (3, 3)] if method == "gpm-sd" else [(2, 3)]:
        interrupt(monkeypatch, task, epoch)
        assert main(command(method, "parts", *keys)) == 130
    assert main(command(method, "parts", *keys)) == 0
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("cost", "first_rank_says", "expected"),
    [(0, None, [3, 6, 9]), (6, None, [3, 8]), (0, False, []), (0, True, list(range(1, 10)))],
)
def test_saves_follow_the_first_ranks_clock(cost, first_rank_says, expected, monkeypatch):
    """An epoch takes 25 seconds, and a save takes ``cost``."""
    seconds, saved, tick = [0], [], Clock.after_training_epoch

    def take_time(self, strategy, **kwargs):
        tick(self, strategy, **kwargs)
        seconds[0] += 25

    def save(self, state):
        saved.append(state["clock"]["train_exp_epochs"])
        seconds[0] += cost

    class SecondRank(epoch_saving.Peers):
        def broadcast(self, rank, value):
            return first_rank_says if rank == 0 and isinstance(value, bool) else value

    monkeypatch.setattr(Clock, "after_training_epoch", take_time)
    monkeypatch.setattr(epoch_saving, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    monkeypatch.setattr(RunFolder, "save_epoch", save)
    if first_rank_says is not None:
        monkeypatch.setattr(epoch_saving, "Peers", SecondRank)
    assert main(command("naive", "out", "train.epochs=10", "benchmark.first_tasks=1")) == 0
    assert saved == expected


def test_choosing_a_baselines_prediction_is_not_timed_as_training(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(classifying, "choose_prediction", lambda *_: now.insert(0, now[0] + 100))
    words = ["benchmark.scenario=class-incremental", "benchmark.first_tasks=2", "train.epochs=1"]
    words += ["model={name: mlp}", f"--data={write_cifar_pickles(tmp_path / 'data')}"]
    assert main(["run", "cifar100-10-short/naive", *words, "--out=out", "--device=cpu"]) == 0
    assert (now[0], results_in("out")["seconds"]) == (200, [0, 0])


def test_a_plateau_and_the_best_weights_survive(monkeypatch):
    more = ["train.schedule=plateau", "train.keep=best", "train.patience=1", "train.lr=3"]
    more += ["train.min_lr=0.5", "train.epochs=12", "benchmark.first_tasks=2"]
    assert main(command("trgp", "whole", *more)) == 0
    epochs = results_in("whole")["epochs"][1]
    assert 3 <= epochs < 12
    for epoch in range(2, epochs + 1):
        interrupt(monkeypatch, 2, epoch)
        assert main(command("trgp", "parts", *more)) == 130
    assert main(command("trgp", "parts", *more)) == 0
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("method", ["gpm-sd", "sgp"])
def test_best_weights_from_before_a_stop_are_not_taken_for_drift(method, monkeypatch, capsys):
    """The first epoch is the best, and the one after the stop hardly moves the weights."""
    observe = Rate.observe
    monkeypatch.setattr(Rate, "observe", lambda self, _, epoch: observe(self, epoch, epoch))
    more = ["train.schedule=steps", "train.milestones=[5]", "train.decay=1e-3", "train.keep=best"]
    more += ["train.epochs=6", "train.lr=0.5", "benchmark.first_tasks=2"]
    interrupt(monkeypatch, 2, 6)
    assert main(command(method, "parts", *more)) == 130
    assert main(command(method, "parts", *more)) == 0
    assert "changed outside" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(None, ["00:08", "00:04"]), ("in the last epoch", ["00:04"]), ("after it", [])],
)
def test_the_time_left_is_right_when_tasks_stop_early(stop, expected, monkeypatch, capsys):
    """An epoch takes a second. No loss is ever the best, so a task ends after 4 of its 50."""
    more = ["train.schedule=plateau", "train.epochs=50", "train.patience=1"]
    more += ["train.lr=0.1", "train.min_lr=0.01"]
    observe, end_task = Rate.observe, Clock.after_training_exp
    monkeypatch.setattr(Rate, "observe", lambda rate, _, *more: observe(rate, math.inf, *more))

    def end_or_stop(self, strategy, **kwargs):
        if self.train_exp_counter == 1:
            monkeypatch.setattr(Clock, "after_training_exp", end_task)
            raise KeyboardInterrupt
        end_task(self, strategy, **kwargs)

    if stop == "in the last epoch":
        interrupt(monkeypatch, 2, 4)
    elif stop == "after it":
        save_every_epoch(monkeypatch)
        monkeypatch.setattr(Clock, "after_training_exp", end_or_stop)
    if stop:
        assert main(command("naive", "run", *more)) == 130
    seconds, tick = [0.0], Clock.before_training_iteration

    def tick_and_take_time(self, strategy, **kwargs):
        tick(self, strategy, **kwargs)
        seconds[0] += 1.001 / len(strategy.dataloader)  # the time left is rounded down

    monkeypatch.setattr(Clock, "before_training_iteration", tick_and_take_time)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    capsys.readouterr()
    assert main(command("naive", "run", *more)) == 0
    assert results_in("run")["epochs"] == [4, 4, 4]
    assert re.findall(r"\((.*) left\)", capsys.readouterr().err) == expected


def test_augmentation_running_statistics_and_the_teacher_survive(tmp_path, monkeypatch):
    data = write_cifar_pickles(tmp_path / "data")
    words = ["run", "cifar100-10-short/adns-sd", "model.width=2", "benchmark.first_tasks=2"]
    words += ["train.epochs=3", "method.head_epochs=1"]
    words += ["--data", str(data), "--device=cpu", "--out"]
    assert main([*words, "whole"]) == 0
    interrupt(monkeypatch, 2, 3)
    assert main([*words, "parts"]) == 130
    assert main([*words, "parts"]) == 0
    assert_same_run("whole", "parts")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(
    "words",
    [
        "cifar100-10-short/trgp-sd",
        "cifar100-10-short/trgp-sd train.precision=bfloat16 model={name:reduced-resnet18}",
        "cifar100-10-short/adns-sd train.precision=float16",
        "cifar100-10/best",
    ],
)
def test_convolutional_networks_resume_bit_for_bit_on_cuda(words, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    data = write_cifar_pickles(tmp_path / "data", per_class=(20, 1))
    words = ["run", *(word.replace(":", ": ") for word in words.split()), "train.epochs=3"]
    words += ["benchmark.first_tasks=2", f"--data={data}", "--device=cuda", "--out"]
    assert main([*words, "whole"]) == 0
    interrupt(monkeypatch, 2, 3)
    assert main([*words, "parts"]) == 130
    assert main([*words, "parts"]) == 0
    assert_same_run("whole", "parts")


@pytest.mark.slow
def test_a_kill_between_any_two_changes_to_the_folder(monkeypatch):
    """The folder is copied as it stands before each rename, partial files and all."""
    more, replace, numbers = ["train.epochs=2", "benchmark.first_tasks=2"], Path.replace, count()

    def copy_then_replace(self, target):
        shutil.copytree("whole", f"killed-{next(numbers)}")
        return replace(self, target)

    with monkeypatch.context() as patch:
        save_every_epoch(patch)
        patch.setattr(Path, "replace", copy_then_replace)
        assert main(command("trgp-sd", "whole", *more)) == 0
    folders = sorted(Path().glob("killed-*"))
    assert len(folders) == 7
    for folder in folders:
        for unfinished in folder.glob(".*.partial"):
            truncate(unfinished)
        assert main(command("trgp-sd", folder, *more)) == 0
        assert_same_run("whole", folder)


@pytest.mark.slow
def test_real_signals_and_a_second_process(forking, capsys):
    words = command("trgp-sd", "parts", "train.epochs=40")
    for stop, status, awaited in [
        (signal.SIGTERM, 143, "epoch.pt"),
        (signal.SIGKILL, -9, "checkpoint.pt"),
    ]:
        with subprocess.Popen(
            [sys.executable, "-c", SAVING_EVERY_EPOCH, *words],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        ) as process:
            while not Path("parts", awaited).exists():
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            refusal = main(words)
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert (refusal, process.returncode) == (2, status)
        assert "Another process is using parts" in capsys.readouterr().err
    assert main(words) == 0
    assert main(command("trgp-sd", "whole", "train.epochs=40")) == 0
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("writes", [2, 3, 4, 10])
def test_a_full_disk_loses_nothing(writes, monkeypatch, capsys):
    sync, numbers = os.fsync, count()

    def fill_up(descriptor):
        if next(numbers) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        save_every_epoch(patch)
        patch.setattr(os, "fsync", fill_up)
        assert main(command("gpm", "parts")) == 1
    assert "No space left on device: 'parts/" in capsys.readouterr().err
    assert main(command("gpm", "parts")) == main(command("gpm", "whole")) == 0
    assert "Resuming" in capsys.readouterr().err
    assert_same_run("whole", "parts")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("spoil", [truncate, flip_a_bit])
@pytest.mark.parametrize(("name", "place"), [("epoch.pt", "task 2"), ("checkpoint.pt", "task 1")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, place, spoil, monkeypatch, capsys):
    interrupt(monkeypatch, 3, 2)
    main(command("gpm", "parts"))
    spoil(Path("parts", name))
    assert main(command("gpm", "parts")) == main(command("gpm", "whole")) == 0
    log = capsys.readouterr().err
    assert f"{name} is damaged. Going back" in log
    assert f"Resuming after {place} of 3" in log
    assert_same_run("whole", "parts")


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("spoil", "more", "message"),
    [
        (lambda file: None, ["seed=1"], "seed (0 there, 1 here)"),
        (truncate, [], "checkpoint.pt is damaged"),
        (lambda file: torch.save(Touch(), file), [], "more than tensors and plain data"),
        (lambda file: torch.save({"format": 2}, file), [], "Upgrade"),
        (lambda file: torch.save(torch.load(file) | {"data": "other"}, file), [], "other data"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_left_as_it_is(
    spoil, more, message, monkeypatch, capsys
):
    interrupt(monkeypatch, 2, 2)
    main(command("gpm", "out"))
    spoil(Path("out/checkpoint.pt"))
    before = {path: path.read_bytes() for path in Path("out").glob("[!.]*")}

    assert main(command("gpm", "out", *more)) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("out").glob("[!.]*")} == before
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["epoch.pt", "checkpoint.pt"])
def test_a_users_file_is_not_taken_for_a_damaged_checkpoint(name, monkeypatch, capsys):
    interrupt(monkeypatch, 3, 2)
    main(command("naive", "out"))
    file = Path("out", name)
    for write in (lambda: file.write_text("mine"), lambda: torch.save({"weight": 1}, file)):
        write()
        content = file.read_bytes()
        assert main(command("naive", "out")) == 2
        assert "Move it elsewhere" in capsys.readouterr().err
        assert file.read_bytes() == content


def test_a_comparison_refuses_a_folder_that_is_in_use(capsys):
    with locked(Path("out")):
        assert main(["compare", "digits", "--out", "out"]) == 2
    assert "Another process is using out" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["trgp-sd", "adam-nscl", "replay"])
def test_a_checkpoint_does_not_grow_with_the_data(method):
    sizes = []
    for held_out in (0.7, 0.01):
        main(runs.command(method, held_out, f"benchmark.validation={held_out}", "train.epochs=1"))
        sizes.append(Path(f"{held_out}/checkpoint.pt").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]
