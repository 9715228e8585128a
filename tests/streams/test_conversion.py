"""Fast batches for Avalanche's own benchmarks, against the loaders that they replace."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, classic, nc_benchmark
from avalanche.benchmarks.utils import AvalancheDataset, as_classification_dataset
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive, Replay
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from avalanche_sd import GPMSD, TRGPSD, AdNS
from avalanche_sd.engine.batches.sampling import TaskData
from avalanche_sd.engine.batches.tagged import tag_of
from avalanche_sd.models import MLP
from avalanche_sd.plugins import strategy_access
from avalanche_sd.protocol import TrainingProtocol, validate
from avalanche_sd.streams import TensorBatches, conversion, permuted_digits, split_cifar100
from avalanche_sd.streams.batches import Batches
from avalanche_sd.streams.conversion import examples_of
from avalanche_sd.utils.nested import tensors_in
from tests.support.data_copies import write_cifar_pickles, write_cifar_pngs, write_mnist
from tests.support.fake_device import FAKE, FakeDevice
from tests.support.training import build, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:This copy of", "ignore:stream generator", "ignore:Concatenated datasets"
)
NORMALIZE = T.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
BY_TASK = {"return_task_id": True, "class_ids_from_zero_in_each_exp": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchvision")
    write_cifar_pickles(root / "cifar-100-python", per_class=(2, 1))
    shutil.copytree(write_mnist(root / "MNIST" / "raw"), root / "FashionMNIST" / "raw")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
        for name in ("base_folder", "train_list", "test_list", "meta"):
            patch.setattr(CIFAR10, name, getattr(CIFAR100, name))
        yield root


def cifar(root, *steps, kind=CIFAR100, **options):
    """An experience whose images pass through these steps, in training and in evaluation."""
    data = kind(root, transform=T.Compose(steps), **options)
    return nc_benchmark(data, data, 5, task_labels=True, seed=0).train_stream[1]


def plain(make, count, **options):
    return lambda root: make(count, seed=0, dataset_root=root, **options)


def over_torchvision(root):
    data = MNIST(root, transform=T.ToTensor())
    data.targets = data.targets.tolist()
    part = Subset(data, range(59, 19, -1))
    return nc_benchmark(part, data, 2, task_labels=False, seed=0)


BENCHMARKS = {
    "cifar100": plain(classic.SplitCIFAR100, 5),
    "cifar100-by-task": plain(classic.SplitCIFAR100, 5, **BY_TASK),
    "cifar10": plain(classic.SplitCIFAR10, 5, class_ids_from_zero_from_first_exp=True),
    "mnist": plain(classic.SplitMNIST, 2, **BY_TASK),
    "permuted": plain(classic.PermutedMNIST, 2, return_task_id=True),
    "fashion": plain(classic.SplitFMNIST, 2),
    "torchvision": over_torchvision,
    "validation": lambda root: benchmark_with_validation_stream(
        BENCHMARKS["cifar100-by-task"](root), 0.25, shuffle=True, seed=0
    ),
}


class Recorder(SupervisedPlugin):
    """Keeps the last loader and its batches, and skips the training."""

    def before_training_epoch(self, strategy, **kwargs):
        self.before_eval_exp(strategy)
        strategy.stop_training()

    def before_eval_exp(self, strategy, **kwargs):
        self.loader, self.batches = strategy.dataloader, list(strategy.dataloader)


def recorded(experience, *plugins, call="train", **options):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.AdaptiveAvgPool1d(100))
    model.register_parameter("unused", nn.Parameter(torch.zeros(1)))
    recorder, sizes = Recorder(), {"train_mb_size": 8, "eval_mb_size": 8}
    strategy = build(Naive, model, plugins=[*plugins, recorder], **sizes)
    getattr(strategy, call)(experience, **options)
    return recorder


def assert_identical(ours, theirs):
    ours, theirs = list(tensors_in(ours)), list(tensors_in(theirs))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_avalanches_benchmarks_give_the_same_batches_faster(name, root):
    for stream in BENCHMARKS[name](root).streams.values():
        for call in ("train", "eval"):
            slow = recorded(stream[1], call=call, shuffle=False)
            fast = recorded(stream[1], TensorBatches(), call=call, shuffle=False)
            assert isinstance(fast.loader, Batches)
            first = 0 if fast.loader.examples.augmentation is None else 1
            assert first == (call == "train" and name.startswith(("cifar", "validation")))
            assert_identical(*([batch[first:] for batch in each.batches] for each in (fast, slow)))


@pytest.mark.parametrize("name", ["cifar100", "validation"])
def test_the_loaders_shuffle_and_drop_last_are_kept(name, root):
    experience = BENCHMARKS[name](root).train_stream[0]
    for drop_last in (False, True):
        loader = recorded(experience, TensorBatches(), drop_last=drop_last).loader
        assert (loader.shuffle, loader.drop_last) == (True, drop_last)


def test_joined_and_frozen_data_sets_keep_their_order(root):
    first, second = (each.dataset for each in BENCHMARKS["mnist"](root).test_stream)
    other = BENCHMARKS["mnist"](root).train_stream[0].dataset
    joined = first.concat(other).subset([30, 2, 2, 39, 0, 11]).freeze_transforms().eval()
    assert_identical(examples_of(joined).batch(torch.arange(6)), default_collate(list(joined)))
    assert examples_of(first.concat(second)) is None  # two task labels
    first, second = (each.dataset for each in plain(classic.PermutedMNIST, 2)(root).test_stream)
    assert examples_of(first.concat(second)) is None  # two permutations


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomCrop(32, padding=1), T.RandomHorizontalFlip(), T.ToTensor(), NORMALIZE],
        [T.ToTensor(), T.RandomHorizontalFlip(0.2), NORMALIZE, T.RandomCrop(32, padding=1)],
        [T.ToTensor(), T.RandomCrop(32, padding=1), T.Normalize(0.5, 0.25)],
        [T.RandomHorizontalFlip(0.9), T.ToTensor()],
    ],
    ids=["usual", "padded-last", "crop", "flip"],
)
def test_augmentations_have_torchvisions_distribution(steps, root):
    dataset, count = cifar(root, *steps).dataset, 700
    ours = examples_of(dataset).to("cpu").batch(torch.zeros(count, dtype=torch.long), True)[0]
    theirs = torch.stack([dataset[0][0] for _ in range(count)])
    _, kinds = torch.cat([ours, theirs]).flatten(1).unique(dim=0, return_inverse=True)
    ours, theirs = (half.bincount(minlength=kinds.max() + 1) for half in kinds.split(count))
    assert ours.min() > 0 < theirs.min()
    assert ((ours - theirs).abs() < 4 * (ours + theirs).sqrt()).all()


class OwnFlip(T.RandomHorizontalFlip):
    pass


class OwnCifar(CIFAR100):
    pass


class OwnDataset(AvalancheDataset):
    pass


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([OwnFlip(), T.ToTensor()], {}),
        ([T.ToTensor(), T.RandomErasing(p=0.001)], {}),
        ([T.ToTensor(), lambda image: image], {}),
        ([T.ToTensor(), NORMALIZE, NORMALIZE], {}),
        ([T.RandomCrop(32, padding=1, padding_mode="reflect"), T.ToTensor()], {}),
        ([T.RandomCrop(32, padding=1, fill=9), T.ToTensor()], {}),
        ([T.RandomCrop(32, padding=(1, 0)), T.ToTensor()], {}),
        ([T.RandomCrop(30, padding=1), T.ToTensor()], {}),
        ([T.PILToTensor()], {}),
        ([], {}),
        ([T.ToTensor()], {"kind": OwnCifar}),
        ([T.ToTensor()], {"target_transform": int}),
    ],
)
def test_what_is_not_recognised_is_not_converted(steps, options, root, monkeypatch):
    monkeypatch.setattr(conversion, "_agrees", lambda *_: True)
    assert examples_of(cifar(root, *steps, **options).dataset) is None


def test_other_data_sets_and_large_ones_are_not_converted(root, monkeypatch):
    dataset = cifar(root, T.ToTensor()).dataset
    assert examples_of(AvalancheDataset([dataset])) is not None
    for other in (
        OwnDataset([dataset]),
        AvalancheDataset([dataset], collate_fn=lambda batch: default_collate(batch)),
        dataset.replace_current_transform_group((None, lambda label: label)),
        as_classification_dataset(CIFAR100(root, transform=T.ToTensor())),  # no task labels
    ):
        assert examples_of(other) is None
    monkeypatch.setattr(conversion, "MAX_BYTES", len(dataset) * 3072 - 1)
    assert examples_of(dataset) is None


@pytest.mark.parametrize("change", [lambda x, y: (x.flip(1), y), lambda x, y: (x, y + 1)])
def test_a_patched_source_is_noticed_and_the_generator_is_left_alone(change, root, monkeypatch):
    dataset = cifar(root, T.RandomCrop(32, padding=4), T.ToTensor()).dataset
    generator, original = torch.get_rng_state(), CIFAR100.__getitem__
    assert examples_of(dataset) is not None
    monkeypatch.setattr(CIFAR10, "__getitem__", lambda *args: change(*original(*args)))
    assert examples_of(dataset) is None
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: TaskBalancedDataLoader(data.concat(data), batch_size=8),
        lambda data: TaskBalancedDataLoader(data, batch_size=4),
        lambda data: TaskBalancedDataLoader(data, batch_size=8, collate_fn=list),
        lambda data: TaskBalancedDataLoader(data, batch_size=8, sampler=range(9)),
        lambda data: DataLoader(data, 8, sampler=range(9)),
        lambda data: DataLoader(data, 8, collate_fn=list),
    ],
)
def test_a_loader_that_a_plugin_has_changed_is_kept(make, root):
    class Changer(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            self.loader = strategy.dataloader = make(strategy.adapted_dataset)

    changer = Changer()
    assert recorded(cifar(root, T.ToTensor()), changer, TensorBatches()).loader is changer.loader


@pytest.mark.parametrize("place", [0, 1])
def test_replay_keeps_its_loader(place, root):
    strategy = build(Replay, MLP(), mem_size=10)
    strategy.plugins.insert(place, TensorBatches())
    strategy.plugins.append(recorder := Recorder())
    strategy.train(BENCHMARKS["fashion"](root).train_stream)
    assert type(recorder.loader).__name__ == "ReplayDataLoader"


def test_random_transforms_in_evaluation_keep_the_loader(root):
    experience = cifar(root, T.RandomHorizontalFlip(), T.ToTensor())
    assert not isinstance(recorded(experience, TensorBatches(), call="eval").loader, Batches)
    assert conversion.batch_loader(experience.dataset, "cpu") is None


def test_our_data_sets_lose_their_augmentation_with_their_transforms(root):
    dataset = split_cifar100(data=root, validation=0, augment=True).train_stream[0].dataset
    assert examples_of(dataset).augmentation is not None
    for unaugmented in (dataset.eval(), dataset.remove_current_transform_group()):
        assert examples_of(unaugmented).augmentation is None


def sampled(dataset, device="cpu"):
    strategy = SimpleNamespace(train_mb_size=7, device=torch.device(device))
    return list(TaskData(strategy_access.indexed(strategy, [dataset]), seed=(0,), count=23))


@pytest.mark.parametrize("name", ["cifar100-by-task", "permuted", "digits", "pngs"])
def test_remember_gets_the_very_same_batches_on_the_device(name, root, tmp_path, monkeypatch):
    ours = {
        "digits": lambda _: permuted_digits(2),
        "pngs": lambda _: split_cifar100(data=write_cifar_pngs(tmp_path), augment=True),
    }
    dataset = (BENCHMARKS | ours)[name](root).train_stream[1].dataset
    fast = sampled(dataset)
    assert all(tag_of(batch) is None for batch in fast)
    with FakeDevice():
        assert all(tensor.is_meta for tensor in tensors_in(sampled(dataset, FAKE)))
    monkeypatch.setattr(strategy_access, "batch_loader", lambda *_: None)
    assert_identical(fast, sampled(dataset))


@pytest.mark.parametrize("kind", [GPMSD, TRGPSD])
def test_whole_batches_change_no_result(kind, root, monkeypatch):
    stream, results = BENCHMARKS["mnist"](root).train_stream, []
    for _ in range(2):
        torch.manual_seed(0)
        model = MTSimpleMLP(hidden_size=8)
        strategy = build(kind, model, torch.optim.SGD(model.parameters(), lr=0.01), samples=16)
        strategy.train(stream)
        results.append([weights(model), strategy.projector.state_dict()])
        monkeypatch.setattr(strategy_access, "batch_loader", lambda *_: None)
    assert_identical(*results)


def test_adns_does_not_mistake_one_experience_for_another_of_its_size(root):
    stream, results = plain(classic.PermutedMNIST, 3)(root).train_stream, []
    for store_logits in (True, False):
        torch.manual_seed(0)
        options = {"store_logits": store_logits, "rebuild_every": 100}
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        strategy = build(AdNS, model, optimizer, plugins=[TensorBatches()], **options)
        strategy.train([stream[0], stream[0], stream[1], stream[2]], shuffle=False)
        results.append(weights(model))
    assert_identical(*results)


def test_validation_is_mixed_as_before_and_uploaded_once_a_task(root, monkeypatch):
    benchmark = benchmark_with_validation_stream(BENCHMARKS["fashion"](root), 0.5)
    norm = nn.BatchNorm1d(784, track_running_stats=False)
    model, uploads, original = nn.Sequential(nn.Flatten(), norm, MLP()), [], conversion.Examples.to
    monkeypatch.setattr(conversion.Examples, "to", lambda *a: uploads.append(1) or original(*a))
    plugins = [TrainingProtocol(benchmark.valid_stream)]
    strategy = build(Naive, model, plugins=plugins, train_epochs=3, eval_mb_size=5)
    strategy.train(benchmark.train_stream)
    assert len(uploads) == 2

    fast = validate(strategy, benchmark.valid_stream[1].dataset)
    monkeypatch.setattr(conversion, "MAX_BYTES", 0)
    assert fast == validate(strategy, benchmark.valid_stream[1].dataset)
    assert len(uploads) == 3
