"""The baseline ``icarl`` against Avalanche's own strategy, and against its definition."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import ICaRL as AvalancheICaRL
from avalanche.training import Naive
from torch.nn.functional import normalize

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.running.baselines import ICaRL
from avalanche_sd.plugins import ClassIncrementalPlugin
from tests.support.scenarios import accuracy, blobs, network, online, split

SETTINGS = {"train_epochs": 3, "train_mb_size": 10_000, "eval_mb_size": 100, "evaluator": None}
pytestmark = pytest.mark.filterwarnings("ignore:No loggers")


def icarl(model, memory_size, *plugins, **settings):
    own, optimizer = ICaRL(memory_size), torch.optim.SGD(model.parameters(), 0.05)
    return Naive(
        model=model,
        optimizer=optimizer,
        criterion=own,
        plugins=[own, *plugins],
        **SETTINGS | settings,
    )


def test_it_trains_and_predicts_as_avalanches_strategy_does():
    """With one exemplar a class, both forms of herding choose the same one."""
    data, model = blobs(), network()
    tasks, other = split(data).train_stream, copy.deepcopy(model)
    icarl(model, 1).train(tasks)
    theirs = AvalancheICaRL(
        feature_extractor=other[0],
        classifier=other[1],
        optimizer=torch.optim.SGD(other.parameters(), 0.05 * 6),  # its loss is a mean over classes
        memory_size=1,
        buffer_transform=None,
        fixed_memory=False,
        **SETTINGS,
    )
    theirs.train(tasks)
    torch.testing.assert_close(model[0].state_dict(), other[0].state_dict())
    x = 3 * torch.randn(200, 12)
    assert torch.equal(model(x).argmax(1), theirs.model.eval()(x).argmax(1))


@pytest.mark.parametrize("grows", [False, True])
def test_with_room_for_all_examples_the_head_holds_the_class_means(grows):
    data, model = blobs(), network(grows)
    icarl(model, 1000).train(split(data).train_stream)
    x, y = data.tensors
    unit = normalize(model[0](x))
    means = torch.stack([unit[y == label].mean(0) for label in range(6)])
    assert torch.equal(model.eval()(x).argmax(1), (unit @ normalize(means).T).argmax(1))


def test_the_memory_is_shared_among_the_classes():
    counts, watch = [], SupervisedPlugin()
    watch.after_backward = lambda strategy: counts.append(strategy.mb_y.unique(return_counts=True))
    icarl(network(), 12, watch, train_epochs=1).train(split(blobs()).train_stream)
    sizes = [sorted(each.tolist()) for _, each in counts]
    assert sizes == [[16, 16], [6, 6, 16, 16], [3, 3, 3, 3, 16, 16]]


def test_our_classifier_leaves_its_training_alone():
    data, model = blobs(), network()
    tasks, other = split(data).train_stream, copy.deepcopy(model)
    icarl(model, 12).train(tasks)
    icarl(other, 12, ClassIncrementalPlugin()).train(tasks)
    torch.testing.assert_close(model[0].state_dict(), other[0].state_dict())
    assert accuracy(other, data) > 0.95


def test_an_online_stream_is_refused():
    with pytest.raises(InputError, match="icarl needs whole tasks"):
        icarl(network(), 12).train(online(split(blobs()).train_stream, 8, True))
