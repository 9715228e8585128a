import pytest
import torch
from avalanche.training import Naive
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.functional import crop, hflip

from avalanche_sd.models import MLP
from avalanche_sd.streams import TensorBatches, split_cifar100
from avalanche_sd.streams.augment import CropAndFlip
from tests.support.data_copies import write_cifar_pickles
from tests.support.fake_device import FAKE, FakeDevice
from tests.support.training import build


def test_each_image_gets_one_of_torchvisions_crops_and_all_of_them_occur(device):
    image, black = torch.rand(3, 9, 7) + 1, torch.tensor([-1.0, -2.0, -3.0]).view(3, 1, 1)
    crops = [
        crop(image - black, top, left, 9, 7) + black
        for top in range(-2, 3)
        for left in range(-2, 3)
    ]
    possible = torch.stack([*crops, *map(hflip, crops)]).flatten(1)
    results = CropAndFlip(black, margin=2)(image.expand(2000, -1, -1, -1).to(device)).cpu()
    distances, matches = (results.flatten(1)[:, None] - possible).abs().amax(2).min(1)
    assert distances.max() < 1e-6
    assert 15 < matches.bincount(minlength=50).min() <= matches.bincount().max() < 70


def test_a_seed_fixes_the_crops_and_three_numbers_an_image_are_sent_without_waiting():
    images, sent = torch.rand(6, 3, 9, 7), []
    torch.manual_seed(1)
    offsets, flips = torch.randint(5, (2, 6)) - 2, torch.rand(6) < 0.5
    crops = [crop(image, *at, 9, 7) for image, at in zip(images, offsets.T.tolist(), strict=True)]
    expected = [hflip(each) if flip else each for each, flip in zip(crops, flips, strict=True)]

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and kwargs.get("device") == FAKE:
                sent.append((args[0].numel(), kwargs.get("non_blocking")))
            return func(*args, **kwargs or {})

    with FakeDevice():
        augment, images = CropAndFlip(torch.zeros(3, 1, 1).to(FAKE), margin=2), images.to(FAKE)
        torch.manual_seed(1)
        with Uploads():
            results = augment(images)
        results = results.cpu()
    assert torch.equal(results, torch.stack(expected))
    assert sent == [(3 * 6, True)]


@pytest.mark.filterwarnings("ignore:This copy of")
@pytest.mark.parametrize("plugins", [[], [TensorBatches()]], ids=["loader", "tensors"])
def test_only_training_is_augmented(plugins, tmp_path):
    data = write_cifar_pickles(tmp_path / "cifar-100-python")
    plain, augmented = (split_cifar100(data=data, augment=switch) for switch in (False, True))
    expected = torch.stack([x for x, _, _ in plain.train_stream[0].dataset])

    model, seen = MLP(3072), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    strategy = build(Naive, model, plugins=plugins, train_mb_size=99, eval_mb_size=99)
    strategy.train(augmented.train_stream[0], shuffle=False)
    strategy.eval(augmented.train_stream[0])
    assert (seen[0] != expected).flatten(1).any(1).float().mean() > 0.8
    torch.testing.assert_close(seen[1], expected)
