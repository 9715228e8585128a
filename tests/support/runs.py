"""Starting, stopping and comparing runs of the command line."""

import json
from itertools import count
from pathlib import Path

import torch
from avalanche.training.plugins.clock import Clock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_sd.experiments.running import epochs as epoch_saving

QUICK = ["train.epochs=1", "benchmark.first_tasks=3", "--device=cpu"]
SMALL = ["train.epochs=3", "benchmark.first_tasks=3", "model.hidden=[24]", "train.batch_size=128"]


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def curves_in(folder):
    """The steps and values of each TensorBoard scalar."""
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def command(method, out, *more):
    return ["run", f"digits/{method}", *SMALL, *more, "--device=cpu", "--out", str(out)]


def save_every_epoch(monkeypatch):
    monkeypatch.setattr(epoch_saving, "seconds_until_save", lambda _: 0)


def interrupt(monkeypatch, task, epoch, occurrence=1):
    """Stop once, in the first step of that epoch, which a task may run twice. All count from 1.

    From here on every epoch is saved. So a run from before shows that saving changes nothing.
    """
    save_every_epoch(monkeypatch)
    tick, occurrences = Clock.after_training_iteration, count(1)

    def tick_or_stop(self, strategy, **kwargs):
        tick(self, strategy, **kwargs)
        place = self.train_exp_counter + 1, self.train_exp_epochs + 1, self.train_epoch_iterations
        if place == (task, epoch, 1) and next(occurrences) == occurrence:
            monkeypatch.setattr(Clock, "after_training_iteration", tick)
            raise KeyboardInterrupt

    monkeypatch.setattr(Clock, "after_training_iteration", tick_or_stop)


def assert_same_run(first, second):
    unmeasured = {"seconds": 0, "peak_memory_bytes": 0}
    assert results_in(first) | unmeasured == results_in(second) | unmeasured
    assert curves_in(first) == curves_in(second)
    one, other = (torch.load(Path(folder, "checkpoint.pt")) for folder in (first, second))
    torch.testing.assert_close(one["model"], other["model"], atol=0, rtol=0)
    if one["projector"]:
        for part in ("layers", "scalings", "anchors"):
            torch.testing.assert_close(
                one["projector"][part], other["projector"][part], atol=0, rtol=0
            )
    left = {file.name for file in Path(second).glob("[!.]*") if "tfevents" not in file.name}
    assert left - {"log.txt"} == {"run.yaml", "checkpoint.pt", "results.json"}
