"""A step can be captured and replayed without our Python, as in a CUDA graph, and compiled."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
from torch.optim import SGD, Adam
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from avalanche_sd import ProjectionPlugin, Projector, SpaceDecoupling
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.methods import METHODS
from avalanche_sd.models import ReducedResNet18
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.streams import TensorBatches
from tests.support.combinations import in_pairs
from tests.support.training import (
    assert_equal_weights,
    build,
    learn,
    random_task,
    train_without_ending,
    weights,
)

OPTIONS = {"trgp": {"trust": 0.0}, "adns": {"head_epochs": 1}}
OPTIMIZERS = {
    "sgd": lambda parameters, one: SGD(parameters, 0.05 * one, fused=True),
    "decay": lambda parameters, one: SGD(parameters, 0.05 * one, 0.9, 0, 1e-3, fused=True),
    "adam": lambda parameters, one: Adam(
        parameters, 0.01 * one, fused=True, capturable=one.is_cuda
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:These layers are full")


class Graph(TorchDispatchMode):
    """Records operators with their very tensors. A replay writes each result where it first was."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and not func.is_view:
            # `data` keeps the memory that a tensor has now, whatever it is later made to point to.
            pinned = tree_map_only(
                torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, result)
            )
            self.calls.append((func, *pinned))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            results = func(*args, **kwargs)
            for new, old in zip(tree_leaves(results), tree_leaves(recorded), strict=True):
                if isinstance(old, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)


def captured(step, device):
    """Takes the step, and returns a graph that takes it again."""
    if device.type == "cpu":
        with Graph() as graph:
            step()
        return graph
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()  # capturing alone runs nothing
    return graph


def network():
    convolutions = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3, padding=1)
    head = nn.Flatten(), nn.Linear(24, 48), nn.Tanh(), nn.Linear(48, 3)
    return nn.Sequential(nn.Unflatten(1, (4, 6)), *convolutions, *head)


@in_pairs(method=METHODS, optimizer=OPTIMIZERS, decoupling=[None, SpaceDecoupling()])
def test_replayed_steps_equal_eager_ones_bit_for_bit(
    method, optimizer, decoupling, device, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    start, old = network().to(device), random_task(2, device=device)
    batches = [random_task(device=device) for _ in range(7)]

    def trained(replays):
        model = copy.deepcopy(start)
        stepper = OPTIMIZERS[optimizer](model.parameters(), torch.ones((), device=device))
        projector = Projector(model, method, decoupling=decoupling, **OPTIONS.get(method, {}))
        learn(projector, stepper, [[old]])
        projector.begin_task(batches[:1])
        (x, y), graph = copy.deepcopy(batches[0]), None

        def step():
            stepper.zero_grad()
            with projector.task(1):
                output = model(x)
            loss = nn.functional.cross_entropy(output, y) + projector.penalty(x, output)
            projector.step(stepper, loss)

        for index, (inputs, labels) in enumerate(batches):
            x.copy_(inputs), y.copy_(labels)
            if index == 5:
                stepper.param_groups[0]["lr"].mul_(0.3)
            if index == 2 and replays:  # after two steps to warm up
                graph = captured(step, device)
            else:
                graph.replay() if graph else step()
        trained = weights(model)
        projector.end_task(batches[:1])
        projector.remember(batches[:1])  # which would warn, if it took the replays for drift
        return trained

    torch.testing.assert_close(trained(replays=True), trained(replays=False), atol=0, rtol=0)


class Replaying(Naive):
    """Captures its second step on the last task. Batches and the schedule stay outside."""

    def training_epoch(self, **kwargs):
        for index, batch in enumerate(self.dataloader):
            if index < 2 or self.clock.train_exp_counter == 0:
                self.mbatch, self._graph = batch, Graph()
                self._before_training_iteration()
                with self._graph:
                    self._step()
            else:
                for static, new in zip(self.mbatch, batch, strict=True):
                    static.copy_(new)
                self._before_training_iteration()
                self._graph.replay()
            self._after_training_iteration()

    def _step(self):
        self.optimizer.zero_grad()
        self._before_forward()
        self.mb_output = self.forward()
        self.loss = self.criterion()
        self._before_backward()
        self.backward()
        self._after_backward()
        self.optimizer_step()


class LoggedLoss(SupervisedPlugin):
    def before_training(self, strategy, **kwargs):
        self.values = {}
        strategy.evaluator.publish_metric_value = lambda p: self.values.update({p.name: p.value})


@pytest.mark.parametrize("method", ["gpm", "trgp", "adns"])
def test_a_strategys_step_replays_under_a_schedule(method, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    stream, ends = random_stream((3, 32, 32), 20, tasks=2), []
    for kind in (Naive, Replaying):
        torch.manual_seed(0)
        model, logged = ReducedResNet18(2, size=32, width=2), LoggedLoss()
        projection = ProjectionPlugin(
            method, decoupling=SpaceDecoupling(), **OPTIONS.get(method, {})
        )
        plugins = [TensorBatches(), TrainingProtocol(schedule="cosine"), projection, logged]
        optimizer = OPTIMIZERS["adam" if method == "adns" else "sgd"](
            model.parameters(), torch.ones(())
        )
        strategy = build(kind, model, optimizer, train_mb_size=5, plugins=plugins)
        strategy.train(stream[0])
        train_without_ending(strategy, stream[1])
        ends.append((model, logged.values))
    assert_equal_weights(ends[0][0], ends[1][0])
    assert ends[0][1]["training/loss"] == pytest.approx(ends[1][1]["training/loss"], rel=1e-6)


def test_trgps_scaling_is_compiled_once_a_task_into_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    plain, loaders = network(), [[random_task(2)] for _ in range(3)]
    twin = copy.deepcopy(plain)
    for model in (plain, torch.compile(twin, backend=backend, fullgraph=True)):
        projector = Projector(model, "trgp", trust=0.0, decoupling=SpaceDecoupling())
        learn(projector, SGD(model.parameters(), 0.1), loaders, epochs=3)
    assert_equal_weights(twin, plain)
    assert ["index_add" in graph.code for graph in graphs] == [False, True, True]
