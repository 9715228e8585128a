"""What ``test_distributed`` runs, alone and on each rank. Under torchrun it saves the results."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from avalanche_sd import Projector, SpaceDecoupling
from tests.support.training import (
    EXACT,
    predict,
    random_task,
    relative_change,
    small_mlp,
    train,
    weights,
)

SETTINGS = {
    "gpm": {"samples": None},
    "sgp": {"samples": None, "decoupling": SpaceDecoupling()},
    "trgp": {"samples": None, "trust": 0.1},
    "adam-nscl": {"norm_penalty": 0},
    "adns": {"norm_penalty": 0, "head_epochs": 1, "head_lr": 0.1},
}


def place():
    return (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)


def wrapped(model, **options):
    return DistributedDataParallel(model, **options) if dist.is_initialized() else model


def learn_three_tasks(method, **overrides):
    """Each rank has half of every batch. Clipping needs the same gradients on all."""
    torch.manual_seed(0)
    (rank, ranks), plain = place(), nn.Sequential(nn.LayerNorm(24), *small_mlp()).double()
    model, optimizer = wrapped(plain), torch.optim.SGD(plain.parameters(), lr=0.2)
    projector = Projector(model, method, **SETTINGS[method] | overrides)
    projector.attach(optimizer)
    for task, (x, y) in enumerate([random_task(count) for count in (8, 60, 8)]):
        x, y = x.double()[rank::ranks], y[rank::ranks]
        projector.begin_task([(x, y)])

        def epochs(task=task, x=x, y=y):
            for _ in range(5):
                optimizer.zero_grad()
                with projector.task(task, batch=(x, y)):
                    output = model(x)
                    loss = nn.functional.cross_entropy(output, y) + projector.penalty(x, output)
                    loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()

        epochs()
        projector.end_task([(x, y)] * (1 + rank), train=epochs)
        projector.remember(x.split(2 + 5 * rank))  # unequal numbers of batches
    state = projector.state_dict()
    bases = {name: projector.basis(name) for name in state["layers"]}
    return {"weights": weights(projector.export(2)), "bases": bases, "state": state}


def with_running_statistics():
    """How far the outputs move on what one rank alone has remembered."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(24, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 3))
    model, optimizer = wrapped(plain), torch.optim.AdamW(plain.parameters(), lr=0.01)
    old, new = [(random_task(6), random_task(6)) for _ in range(2)][place()[0]]
    projector = Projector(model, **EXACT)
    projector.attach(optimizer)
    train(model, optimizer, old, steps=5)
    projector.remember([old] if place()[0] else [])
    before = predict(plain, old[0])
    train(model, optimizer, new)
    return relative_change(predict(plain, old[0]), before)


def output_gradients():
    """With one output, the random signs do not matter. The second rank has all but one example."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    inputs = torch.randn(9, 5).double()
    projector = Projector(wrapped(model), softness=0.01, two_sided=True, samples=None)
    projector.remember([inputs.split([1, 8])[place()[0]] if dist.is_initialized() else inputs])
    outputs = projector.state_dict()["layers"]["0"][0]["outputs"]
    return outputs["leading"].T @ outputs["leading"] + outputs["even"] * torch.eye(6)


def sample_size():
    torch.manual_seed(place()[0])
    projector = Projector(nn.Linear(24, 2), threshold=1.0, samples=7)
    projector.remember([torch.randn(20, 24)])
    return projector.basis("").shape[1]


def error_of(action, argument):
    try:
        action(argument)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def refusals():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, inputs = small_mlp(), torch.full((2, 24), [1.0, torch.nan][place()[0]])
    projector = Projector(model)
    errors = [error_of(projector.remember, batches) for batches in ([inputs], [])]
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return [*errors, error_of(projector.attach, torch.optim.SGD(model.parameters()))]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "These layers are full")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {method: learn_three_tasks(method) for method in SETTINGS}
    results["penalised"] = learn_three_tasks("adam-nscl", norm_penalty=1.0)
    results["extended"] = learn_three_tasks("trgp", extensions=["flat-minima", "weight-merging"])
    results["two-sided"] = learn_three_tasks("trgp", softness=0.01, two_sided=True)
    results["gradients"] = output_gradients()
    results |= {"moved": with_running_statistics(), "sample": sample_size(), "errors": refusals()}
    torch.save(results, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
