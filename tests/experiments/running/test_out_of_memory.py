"""A run that cannot fit in memory ends with exit status 2 and a remedy."""

import errno
from pathlib import Path

import psutil
import pytest
import torch
from avalanche.training.plugins.clock import Clock

from avalanche_sd.cli import main
from tests.support.runs import command, interrupt

resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def _limited(empty_folder):
    """Leave 3 GB of address space, so that a check that fails cannot take the machine down."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 10**9, before[1])
    )
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run miniimagenet-20/gpm-sd model.width=1000000", "model.width: the weights alone"),
        ("run cifar100-10/adns model.width=1000", "model.width: the weights alone"),
        (f"run cifar100-10/adns model.width={10**400}", "model.width: the weights alone"),
        (f"run cifar100-10-vit/gpm model.size={10**30}", "model.size: the weights alone"),
        (f"run digits/gpm model.hidden=[{10**30}]", "model.hidden: the weights alone"),
        ("compare digits model.hidden=[100000,100000]", "model.hidden: the weights alone"),
        ("run digits/gpm benchmark.tasks=1000000000", "at most 10,000 for digits"),
        ("run cifar100-10/gpm benchmark.tasks=1000000000", "at most 50 for cifar100"),
        ("compare pmnist benchmark.tasks=1000000000", "at most 10,000 for pmnist"),
    ],
    ids=lambda text: text[:40],
)
def test_an_absurd_size_is_refused_before_anything_is_built(words, message, capsys):
    assert main([*words.split(), "--device=cpu"]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_ones_own_layer_that_cannot_be_allocated(capsys):
    model = "model={name: torch.nn.Linear, arguments: {in_features: 1000000, out_features: 100000}}"
    assert main(["run", "digits/gpm", model, "--device=cpu"]) == 2
    assert "error: out of memory" in capsys.readouterr().err


def throw(error):
    raise error


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(10**12),
        lambda: bytearray(10**12),
        lambda: throw(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")),
        lambda: throw(OSError(errno.ENOMEM, "Cannot allocate memory")),
    ],
)
def test_running_out_while_training(exhaust, monkeypatch, capsys):
    monkeypatch.setattr(Clock, "after_training_iteration", lambda *_, **__: exhaust())
    assert main(command("gpm-sd", "out")) == 2
    assert "error: out of memory" in capsys.readouterr().err


def test_a_checkpoint_that_does_not_fit_in_memory_is_not_called_damaged(monkeypatch, capsys):
    interrupt(monkeypatch, 3, 1)
    main(command("naive", "out"))
    load, calls = torch.load, iter([lambda *_, **__: bytearray(10**12)])
    monkeypatch.setattr(torch, "load", lambda *a, **k: next(calls, load)(*a, **k))
    assert main(command("naive", "out")) == 2
    assert "error: out of memory" in capsys.readouterr().err
    assert Path("out/checkpoint.pt").exists()
