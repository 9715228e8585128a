"""Batches and models of unusual kinds give the right bases, or an error that names the cause."""

import copy

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from avalanche_sd import FlatMinima, InputError, NumericalError, Projector, SpaceDecoupling
from avalanche_sd.engine.batches.sampling import sample
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.methods import METHODS
from avalanche_sd.utils.free_memory import free_memory
from tests.support.algebra import assert_inside
from tests.support.training import assert_equal_weights, learn, random_task, small_mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*will not learn|These layers are full")
WITH_AND_WITHOUT_SD = pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.rnn, self.head = nn.LayerNorm(6), nn.GRU(6, 40, **options), nn.Linear(40, 3)

    def features(self, x):
        return self.rnn(self.norm(x) if torch.is_tensor(x) else x)[1][-1]

    def forward(self, x):
        return self.head(self.features(x))


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(40, 3)

    def features(self, graph):
        nodes, (sources, targets) = graph
        return torch.zeros_like(nodes).index_add(0, targets, nodes[sources]).tanh()

    def forward(self, graph):
        return self.head(self.features(graph))


LAYOUTS = {
    "packed": lambda: (
        Recurrent(batch_first=True),
        pack_sequence([torch.randn(9 - i, 6) for i in range(8)]),
    ),
    "sequence first": lambda: (Recurrent(), torch.randn(8, 8, 6)),
    "graph": lambda: (Graph(), (torch.randn(8, 40), torch.randint(8, (2, 20)))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_keeps_a_batch_whole_if_its_rows_are_no_examples(layout, device):
    model, inputs = LAYOUTS[layout]()
    features = nn.functional.pad(model.features(inputs), (0, 1), value=1.0).detach()
    projector = Projector(model.to(device), threshold=1.0, samples=5)
    projector.remember([(inputs, torch.arange(8) % 3)])
    assert_inside(features.T, projector.basis("head").cpu(), atol=2e-3)


def test_the_fewest_whole_batches_are_drawn_and_each_is_as_likely():
    batches = [(torch.full((7, 4), number), torch.zeros(4)) for number in range(10)]
    drawn = [list(sample(batches, 9, np.random.default_rng(seed))) for seed in range(300)]
    assert {len(each) for each in drawn} == {3}
    counts = np.bincount([int(x[0, 0]) for each in drawn for x, _ in each])
    assert np.abs(counts - 90).max() < 32  # four standard deviations


@pytest.mark.parametrize("method", METHODS)
def test_a_recurrent_layer_runs_as_cudnn_needs_for_a_backward_pass(method, device):
    model, modes = Recurrent(batch_first=True, num_layers=2, dropout=0.5).to(device).eval(), set()
    model.rnn.register_forward_hook(lambda rnn, *_: modes.add((rnn.training, rnn.dropout)))
    projector, batches = Projector(model, method), [random_task(8, (5, 6))]
    projector.remember(batches)
    projector.begin_task(batches)
    assert modes == {(True, 0)}
    assert (model.rnn.training, model.rnn.dropout) == (False, 0.5)


def trained(model, method, **settings):
    torch.manual_seed(1)
    tasks, projector = [[random_task()] for _ in range(2)], Projector(model, method, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    projector.attach(optimizer)
    for task, loader in enumerate(tasks):
        projector.begin_task(loader)
        for x, y in copy.deepcopy(loader + copy.deepcopy(loader)):
            optimizer.zero_grad()
            with projector.task(task, batch=(x, y)):
                output = model(x)
                (nn.functional.cross_entropy(output, y) + projector.penalty(x, output)).backward()
            optimizer.step()
        projector.end_task(loader)
        projector.remember(loader)
    return projector.export(1)


@WITH_AND_WITHOUT_SD
@pytest.mark.parametrize(
    ("method", "extensions"), [("trgp", []), ("adns", []), ("gpm", [FlatMinima()])]
)
def test_a_model_may_change_its_input_in_place(method, extensions, decoupling):
    model = small_mlp()
    results = [
        trained(
            nn.Sequential(nn.LeakyReLU(0.3, inplace), copy.deepcopy(model)),
            method,
            extensions=extensions,
            decoupling=decoupling,
        )
        for inplace in (False, True)
    ]
    assert_equal_weights(*results)


@WITH_AND_WITHOUT_SD
@pytest.mark.parametrize("method", METHODS)
def test_the_calls_may_be_made_in_inference_mode(method, decoupling, monkeypatch):
    model = nn.Sequential(nn.LayerNorm(24), small_mlp())
    expected = trained(copy.deepcopy(model), method, decoupling=decoupling)
    for call in ("attach", "begin_task", "end_task", "remember"):
        monkeypatch.setattr(Projector, call, torch.inference_mode()(getattr(Projector, call)))
    assert_equal_weights(trained(model, method, decoupling=decoupling), expected)


def test_a_sparse_input_gives_the_basis_of_the_dense_one():
    inputs, projector = torch.randn(6, 24).relu(), Projector(nn.Linear(24, 3, False), threshold=1)
    projector.remember([inputs.to_sparse()])
    assert projector.basis("").shape[1] == 6
    assert_inside(inputs.T, projector.basis(""), atol=1e-5)


def test_what_cannot_be_recorded_is_named():
    model = nn.Sequential(nn.Conv1d(4, 4, 1, bias=False))
    projector, inputs = Projector(model), torch.randn(2, 8, 3)
    with pytest.raises(InputError, match="'0' runs inside vmap"):
        projector.remember([inputs[:, :4]], forward=torch.vmap(model))
    with pytest.raises(InputError, match=r"'0' has 1 group.*applied with 2"):
        projector.remember([inputs], forward=lambda x: torch.conv1d(x, model[0].weight, groups=2))
    with pytest.raises(NumericalError, match=r"Task 731: .*'0'"):
        projector.remember([inputs[:, :4] * torch.nan], task=731)


def test_labels_in_another_place_are_asked_for():
    model, (x, y) = small_mlp(), random_task()
    projector = Projector(model, "trgp")
    learn(projector, torch.optim.SGD(model.parameters(), lr=0.1), [[(x, y)]])
    with pytest.raises(InputError, match="must be a batch's second item"):
        projector.begin_task([(torch.arange(8), x, y)], forward=lambda batch: model(batch[1]))


def test_a_limit_on_the_address_space_counts(monkeypatch):
    limit = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    assert free_memory() == pytest.approx(10**8, rel=0.2)


def test_an_inherited_precision_is_still_inherited_afterwards():
    backends = torch.backends
    try:
        backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
        backends.fp32_precision = "tf32"
        with exact_products(torch.device("cpu")):
            assert backends.cuda.matmul.fp32_precision == "ieee"
        assert backends.cuda.matmul.fp32_precision == "tf32"
        backends.fp32_precision = "ieee"
        assert backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        backends.fp32_precision = "none"
