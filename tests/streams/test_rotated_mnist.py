import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_sd import InputError
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running.catalog import build_benchmark
from avalanche_sd.streams import rotated_mnist
from tests.support.data_copies import write_mnist
from tests.support.runs import results_in

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")


@pytest.fixture
def data(tmp_path):
    return write_mnist(tmp_path / "mnist")


def images_of(experience):
    inputs = torch.cat([x for x, _, _ in experience.dataset])
    return ((inputs * 0.3081 + 0.1307) * 255).round().byte().numpy()


@pytest.mark.parametrize("stream", ["train", "valid", "test"])
def test_each_task_turns_the_same_images_further(data, stream):
    tasks = rotated_mnist(4, data=data).streams[stream]
    plain = images_of(tasks[0])
    assert (images_of(tasks[3]) == np.rot90(plain, axes=(1, 2))).all()
    for task in (1, 2):
        expected = [Image.fromarray(x).rotate(30 * task, fillcolor=int(x[0, 0])) for x in plain]
        # Where two source pixels are equally near, the libraries may choose differently.
        assert (images_of(tasks[task]) == np.stack(expected)).mean() > 0.99
        assert list(tasks[task].dataset.targets) == list(tasks[0].dataset.targets)
        assert tasks[task].task_label == task


def test_a_config_sets_the_angle_and_the_number_of_examples(data):
    def build(seed):
        words = [f"seed={seed}", "benchmark.degrees=180", "benchmark.examples=20"]
        return build_benchmark(Config(**documents.load("rmnist/gpm", words)), data)

    first, second = build(0), build(1)
    train, valid = images_of(first.train_stream[0]), images_of(first.valid_stream[0])
    assert len(train) == len(valid) == 10
    assert len(np.unique([*train, *valid], axis=0)) == 20
    assert (images_of(first.train_stream[1]) == train[:, ::-1, ::-1]).all()
    assert (images_of(second.train_stream[0]) != train).any()
    assert first.source == second.source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"examples": 61}, "at most the 60"), ({"examples": 3}, "too few"), ({"degrees": 400}, "360")],
)
def test_bad_arguments_are_refused(data, arguments, message):
    with pytest.raises(InputError, match=message):
        rotated_mnist(data=data, **arguments)


def test_sd_keeps_up_with_its_base_on_the_real_data(real_data, tmp_path):
    """With a fixed tolerance of 0.999, GPM+SD is four points behind here."""
    for method in ("gpm", "gpm-sd"):
        words = [f"rmnist/{method}", "method.samples=125", f"--data={real_data}", "--device=cpu"]
        assert main(["run", *words, f"--out={tmp_path / method}"]) == 0
    assert results_in(tmp_path / "gpm-sd")["acc"] > results_in(tmp_path / "gpm")["acc"] - 0.5
