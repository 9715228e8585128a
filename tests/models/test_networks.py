import copy

import pytest
import torch

from avalanche_sd.engine.layers import find_layers
from avalanche_sd.models import MLP, AlexNet, PreActResNet18, ReducedResNet18
from tests.support.training import relative_change


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (MLP, [(100, 784), (100, 100), (10, 100)]),
        (
            lambda: AlexNet(tasks=2, classes=5),
            [(64, 48), (128, 576), (256, 512), (2048, 1024), (2048, 2048), (5, 2048), (5, 2048)],
        ),
    ],
)
def test_the_layers_are_those_of_the_gpm_paper(build, shapes):
    assert [(len(layer.weight), layer.size) for layer in find_layers(build()).values()] == shapes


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


def test_alexnets_dropout_drops_its_share_and_keeps_the_mean():
    kept = AlexNet(tasks=1)._drop(torch.ones(100_001), 0.2)
    assert kept.unique().tolist() == [0, 1.25]
    assert float(kept.mean()) == pytest.approx(1, abs=0.01)


def test_alexnets_dropout_follows_torchs_seed_and_differs_from_call_to_call():
    model, ones = AlexNet(tasks=1), torch.ones(8, 5, 7, 7).to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    first, second = model._drop(ones, 0.5), model._drop(ones, 0.5)
    torch.manual_seed(0)
    assert torch.equal(model._drop(ones, 0.5), first)
    assert float((first == second).float().mean()) == pytest.approx(0.5, abs=0.05)


def test_the_reduced_resnet_is_that_of_the_trgp_paper(device):
    model = ReducedResNet18(tasks=1).to(device)
    widths = [len(layer.weight) for layer in find_layers(model).values()]
    assert widths == [20] * 5 + [40] * 5 + [80] * 5 + [160] * 5 + [5]
    assert model.features(torch.randn(2, 3, 84, 84, device=device)).shape == (2, 1440)


@pytest.mark.parametrize("size", [32, 33, 64, 84])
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
