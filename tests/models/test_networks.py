import copy
from functools import partial

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from torch.utils.data import TensorDataset

from avalanche_sd import GPM, InputError, load_checkpoint, save_checkpoint
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.models import MLP, AlexNet, PreActResNet18, ReducedResNet18
from avalanche_sd.protocol import parameter_groups
from tests.support.training import build, relative_change


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (MLP, [(100, 784), (100, 100), (10, 100)]),
        (
            lambda: AlexNet(tasks=2, classes=5),
            [(64, 48), (128, 576), (256, 512), (2048, 1024), (2048, 2048), (5, 2048), (5, 2048)],
        ),
    ],
)
def test_the_layers_are_those_of_the_gpm_paper(make, shapes):
    assert [(len(layer.weight), layer.size) for layer in find_layers(make()).values()] == shapes


def test_alexnet_gives_each_example_of_a_mixed_batch_its_own_head(device):
    model, tasks = AlexNet(tasks=2).to(device).eval(), torch.tensor([0, 1, 1, 1], device=device)
    images = torch.randn(4, 3, 32, 32, device=device)
    expected = torch.cat([model(images, 0)[:1], model(images, 1)[1:]])
    torch.testing.assert_close(model(images, tasks), expected)


def test_a_compiled_network_trains_alike_without_a_graph_break():
    model = AlexNet(tasks=2)
    compiled, images = copy.deepcopy(model), torch.randn(16, 3, 32, 32)
    compiled.compile(backend="aot_eager", fullgraph=True)
    for task in (0, 1):
        for each in (model, compiled):
            each(images + task, torch.full((16,), task)).sum().backward()
    torch.testing.assert_close(compiled.statistics.state_dict(), model.statistics.state_dict())
    torch.testing.assert_close(compiled.eval()(images, 0), model.eval()(images, 0))


def dropped(model, images):
    """Return the factor by which the last dropout scaled each positive feature."""
    before = []
    with model.norm5.register_forward_hook(lambda *args: before.append(args[2])):
        after = model.backbone(images)
    return (after / before[-1]).detach()[before[-1] > 0]


def test_alexnets_dropout_drops_its_share_and_keeps_the_mean():
    factors = dropped(AlexNet(tasks=1), torch.randn(32, 3, 32, 32))
    assert factors.unique().tolist() == [0, 2]
    assert float(factors.mean()) == pytest.approx(1, abs=0.03)


def test_alexnets_first_dropout_drops_a_fifth():
    model, inputs = AlexNet(tasks=1), []
    model.norm1.register_forward_hook(lambda *args: torch.ones_like(args[2]))
    model.conv2.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.backbone(torch.randn(16, 3, 32, 32))
    # Pooling gives 0 only where all four of its values were dropped.
    assert inputs[-1].unique().tolist() == [0, 1.25]
    assert float((inputs[-1] == 0).float().mean()) == pytest.approx(0.2**4, rel=0.2)


def test_alexnets_dropout_follows_torchs_seed_and_differs_from_call_to_call():
    model, images = AlexNet(tasks=1), torch.randn(4, 3, 32, 32)
    torch.manual_seed(0)
    first, second = model.backbone(images), model.backbone(images)
    torch.manual_seed(0)
    assert torch.equal(model.backbone(images), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("size", [19, 33, 40])
def test_alexnet_takes_other_sizes(size):
    assert AlexNet(tasks=1, size=size)(torch.randn(2, 3, size, size), 0).shape == (2, 10)


def test_alexnet_refuses_images_that_are_too_small():
    with pytest.raises(InputError, match="at least 19 x 19"):
        AlexNet(size=18)


def two_tasks(classes):
    labels = torch.arange(24) % sum(classes)
    data = TensorDataset(torch.randn(24, 3, 16, 16), labels)
    data.targets = labels.tolist()
    sizes = {"per_exp_classes": dict(enumerate(classes)), "shuffle": False}
    return nc_benchmark(data, data, 2, True, class_ids_from_zero_in_each_exp=True, **sizes)


@pytest.mark.parametrize("kind", [partial(ReducedResNet18, size=16), PreActResNet18])
@pytest.mark.filterwarnings("ignore:These layers are full")
def test_a_network_gains_a_head_for_a_new_task(kind, device, tmp_path):
    def strategy_of_one_task():
        model = kind(tasks=1, classes=2, width=2).to(device)
        optimizer = torch.optim.SGD(parameter_groups(model), lr=0.1)
        return build(GPM, model, optimizer, threshold=1.0, samples=None, device=device)

    benchmark, strategy = two_tasks([2, 4]), strategy_of_one_task()
    model, old = strategy.model, torch.stack([x for x, *_ in benchmark.train_stream[0].dataset])
    old = old.to(device)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    expected, untrained = model.eval()(old, 0), model(old, 1)
    strategy.train(benchmark.train_stream[1])
    assert relative_change(model.eval()(old, 0), expected.detach()) < 1e-3
    assert untrained.shape == (len(old), 4)
    assert not torch.allclose(model(old, 1), untrained)

    save_checkpoint(strategy, tmp_path / "saved.pt")
    loaded = strategy_of_one_task()
    assert load_checkpoint(loaded, tmp_path / "saved.pt", benchmark.train_stream) == 2
    assert torch.equal(loaded.model.eval()(old, 1), model(old, 1))


def test_a_plain_loop_adds_a_task_itself():
    model, images = AlexNet(tasks=1, classes=3).double(), torch.randn(4, 3, 32, 32).double()
    with pytest.raises(InputError, match=r"no head for task 1\. Call its add_task"):
        model(images, 1)
    model.add_task(1)
    model(images, 1)
    built = AlexNet(tasks=2, classes=3).double()
    built.load_state_dict(model.state_dict())
    assert torch.equal(built.eval()(images, 1), model.eval()(images, 1))


def test_the_reduced_resnet_is_that_of_the_trgp_paper(device):
    model = ReducedResNet18(tasks=1).to(device)
    widths = [len(layer.weight) for layer in find_layers(model).values()]
    assert widths == [20] * 5 + [40] * 5 + [80] * 5 + [160] * 5 + [5]
    assert model.features(torch.randn(2, 3, 84, 84, device=device)).shape == (2, 1440)


@pytest.mark.parametrize("size", [1, 16, 17, 32, 33, 64, 84])
def test_the_reduced_resnets_heads_fit_its_images(size):
    assert ReducedResNet18(size=size, width=2)(torch.randn(2, 3, size, size), 19).shape == (2, 5)


def test_the_preactivation_resnet_has_the_layer_sizes_of_adam_nscls_logs(device):
    model = PreActResNet18(tasks=1).to(device)
    sizes = [layer.size for layer in find_layers(model).values()]
    stages = [[576] * 4, [576, 1152, 64, 1152, 1152], [1152, 2304, 128, 2304, 2304]]
    stages += [[2304, 4608, 256, 4608, 4608]]
    assert sizes == [27, *(size for stage in stages for size in stage), 513]
    assert model(torch.randn(2, 3, 32, 32, device=device), 0).shape == (2, 10)


@pytest.mark.parametrize("width", [2, 4, 16, 20])
@pytest.mark.parametrize("kind", [ReducedResNet18, PreActResNet18])
def test_a_resnets_gradients_are_right_at_any_width(kind, width):
    """Float64 goes round oneDNN, whose narrow shortcuts are faulty in one layout."""
    model, images, gradients = kind(width=width), torch.randn(4, 3, 32, 32), []
    for dtype in (torch.float32, torch.float64):
        model.to(dtype).features(images.to(dtype)).square().sum().backward()
        gradients.append([p.grad.double() for n, p in model.named_parameters() if "short" in n])
        model.zero_grad()
    assert max(map(relative_change, *gradients)) < 0.05
