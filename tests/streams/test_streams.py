import numpy as np
import pytest
import torch
from avalanche.benchmarks.classic import PermutedMNIST, SplitCIFAR100
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive, Replay
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.optim import SGD

from avalanche_sd import GPMSD, InputError
from avalanche_sd.data.digits import load_digits
from avalanche_sd.metrics import AccuracyMatrix
from avalanche_sd.models import MLP, AlexNet
from avalanche_sd.streams import (
    TensorBatches,
    permuted_digits,
    permuted_mnist,
    split_cifar100,
    split_image_folders,
)
from avalanche_sd.streams.batches import Batches
from tests.support.data_copies import cifar_arrays, mnist_arrays, write_cifar_pickles, write_mnist
from tests.support.training import assert_equal_weights, build

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(2)


def stacked(experience):
    inputs, labels, tasks = zip(*experience.dataset, strict=True)
    return torch.stack(inputs), torch.tensor(labels), set(tasks)


class Spy(SupervisedPlugin):
    """Keeps the last loader, which Avalanche drops when it is done."""

    def after_training_exp(self, strategy, **kwargs):
        self.loader = strategy.dataloader

    after_eval_exp = after_training_exp


@pytest.mark.parametrize("tasks", [10, 20])
def test_cifar_is_split_in_label_order_and_normalised(tasks, tmp_path):
    benchmark = split_cifar100(tasks, data=write_cifar_pickles(tmp_path / "c"), validation=0.2)
    pixels, labels = map(torch.from_numpy, cifar_arrays()["train"])
    mean, deviation = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]).view(2, 3, 1, 1)
    normalised, width = ((pixels - mean) / deviation).flatten(1), 100 // tasks

    assert len(benchmark.train_stream) == len(benchmark.test_stream) == tasks
    for task in (0, tasks - 1):
        parts = [stacked(benchmark.streams[name][task]) for name in ("train", "valid")]
        inputs, local = (torch.cat([part[index] for part in parts]) for index in (0, 1))
        matches = (inputs.flatten(1)[:, None, :20] == normalised[:, :20]).all(2).nonzero()[:, 1]
        assert sorted(matches.tolist()) == (labels // width == task).nonzero()[:, 0].tolist()
        assert torch.equal(labels[matches], local + task * width)
        assert len(parts[1][0]) == 0.2 * len(inputs)
        assert parts[0][2] == parts[1][2] == {task}


def test_every_task_of_mnist_has_its_own_permutation(tmp_path):
    benchmark = permuted_mnist(2, data=write_mnist(tmp_path / "m"))
    original = (torch.from_numpy(mnist_arrays()["t10k"][0]).flatten(1) / 255 - 0.1307) / 0.3081
    orders = []
    for experience in benchmark.test_stream:
        # A pixel is recognised by its values over all images, in whatever order those come.
        columns = stacked(experience)[0].flatten(1).T.sort().values
        distance, order = torch.cdist(columns, original.T.sort().values).min(1)
        assert distance.max() < 0.02
        assert sorted(order.tolist()) == list(range(784)) != order.tolist()
        orders.append(order.tolist())
    assert orders[0] != orders[1]


def test_a_seed_fixes_the_stream_and_leaves_the_global_generator_alone(digits):
    generator = torch.get_rng_state()
    same, other = permuted_digits(2), permuted_digits(2, seed=1)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(stacked(same.valid_stream[1])[0], stacked(digits.valid_stream[1])[0])
    assert not torch.equal(stacked(other.valid_stream[1])[0], stacked(digits.valid_stream[1])[0])


@pytest.mark.parametrize("validation", [0.2, 0.9])
def test_validation_leaves_every_class_a_training_example(validation, tmp_path):
    for label, count in enumerate([30, 2, 2, 3]):  # the last image of a small class is for testing
        (tmp_path / str(label)).mkdir()
        for number in range(count):
            Image.new("L", (1, 1), 40 * label + number).save(tmp_path / f"{label}/{number:02}.png")
    for seed in range(10):
        benchmark = split_image_folders(1, data=tmp_path, size=1, validation=validation, seed=seed)
        train, valid = (stacked(benchmark.streams[name][0]) for name in ("train", "valid"))
        assert train[1].unique().tolist() == [0, 1, 2, 3]
        assert len(valid[1]) == min(round(validation * 29), 25)
        assert len(torch.cat([train[0], valid[0]]).unique(dim=0)) == 29


def test_validation_is_refused_if_no_class_can_spare_an_example(tmp_path):
    with pytest.raises(InputError, match="set it to 0"):
        split_cifar100(data=write_cifar_pickles(tmp_path / "c", per_class=(1, 1)))


def test_the_validation_data_are_the_first_of_the_seeds_permutation(digits):
    labels = load_digits().train.labels
    labels = labels[np.random.default_rng(0).permutation(len(labels))].tolist()
    assert stacked(digits.valid_stream[0])[1].tolist() == labels[:144]
    assert stacked(digits.train_stream[0])[1].tolist() == labels[144:]


def test_test_data_is_mixed_for_batch_statistics(digits):
    assert len(stacked(digits.test_stream[0])[1][:64].unique()) == 10


@given(count=st.integers(1, 40), size=st.integers(2, 12))
def test_batches_cover_every_example_once_and_none_is_alone(count, size):
    class Numbers(list):
        labels = torch.zeros(0)
        batch = staticmethod(lambda indices, training: indices.tolist())

    batches = Batches(Numbers(range(count)), size, shuffle=True)
    assert sorted(number for batch in batches for number in batch) == list(range(count))
    assert len(batches) == len(list(batches))
    assert min(2, count) <= min(map(len, batches)) <= max(map(len, batches)) <= size + 1


def test_tensor_batches_train_as_a_data_loader_does(digits, device):
    strategies, spies = [], (Spy(), Spy())
    for plugins in ([spies[0]], [spies[1], TensorBatches()]):
        torch.manual_seed(0)
        strategies.append(build(Naive, MLP(256).to(device), plugins=plugins, device=device))
        strategies[-1].train(digits.train_stream[1], shuffle=False)
    assert [isinstance(spy.loader, Batches) for spy in spies] == [False, True]
    assert_equal_weights(strategies[0].model, strategies[1].model)


@pytest.mark.parametrize("place", [0, 2])
def test_tensor_batches_leave_a_replay_loader_alone(digits, place):
    strategy = build(Replay, MLP(256), mem_size=50, plugins=[spy := Spy()])
    strategy.plugins.insert(place, TensorBatches())
    strategy.train(digits.train_stream)
    assert type(spy.loader).__name__ == "ReplayDataLoader"


def test_a_derived_data_set_is_not_taken_for_the_whole(digits):
    dataset = digits.train_stream[0].dataset
    assert dataset.train().examples is dataset.examples is not None
    for derived in (
        dataset.subset([0, 1]),
        dataset.concat(dataset),
        dataset.replace_current_transform_group(lambda x, y: (-x, y)),
        dataset.update_data_attribute("targets", [0] * len(dataset)),
    ):
        assert getattr(derived, "examples", None) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: split_cifar100(7), "Choose from: 1, 2, 4, 5, 10"),
        (lambda: permuted_mnist(0), "tasks: should be greater"),
        (lambda: permuted_digits(validation=1), "validation: should be less than 1"),
        (lambda: permuted_digits(validation=0.9999), "Lower it"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_avalanches_split_cifar100_runs(tmp_path, monkeypatch):
    write_cifar_pickles(tmp_path / "cifar-100-python", per_class=(2, 4))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
    benchmark = SplitCIFAR100(
        10, return_task_id=True, class_ids_from_zero_in_each_exp=True, dataset_root=tmp_path
    )
    model, matrix = AlexNet(batch_statistics=True), AccuracyMatrix()
    strategy = GPMSD(model=model, optimizer=SGD(model.parameters(), lr=0.01), train_mb_size=10)
    strategy.evaluator.metrics = [matrix]
    strategy.train(benchmark.train_stream[:2])
    assert strategy.projector.dimensions()["conv1"]["I"] > 0

    figures = []
    for _ in range(2):  # the test images are not augmented, even when they are mixed
        strategy.eval(benchmark.test_stream[:2])
        figures.append((matrix.acc, strategy.loss.item()))
    assert figures[0] == figures[1]
    assert matrix.acc is not None


def test_the_remedy_for_sorted_data_does_mix_the_batches(tmp_path):
    write_mnist(tmp_path / "MNIST" / "raw")
    stream = PermutedMNIST(1, dataset_root=tmp_path).test_stream
    strategy, orders = build(Naive, MLP(), plugins=[spy := Spy()]), []
    for shuffle in (False, True):
        strategy.eval(stream, shuffle=shuffle)
        orders.append(torch.cat([batch[1] for batch in spy.loader]).tolist())
    assert sorted(orders[0]) == sorted(orders[1])
    assert orders[0] != orders[1]


def test_avalanches_permuted_mnist_runs(tmp_path):
    write_mnist(tmp_path / "MNIST" / "raw")
    benchmark = PermutedMNIST(2, seed=0, dataset_root=tmp_path)
    strategy, ranks = build(GPMSD, MLP(), train_mb_size=10), []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
        ranks.append(strategy.projector.dimensions()["fc1"]["S"])
    assert 0 < ranks[0] <= 60 < ranks[1] <= 120
