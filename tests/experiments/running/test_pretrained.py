"""The presets for pretrained models, on a tiny ViT with random weights."""

import sys

import pytest
import torch
from torchvision.transforms import RandomResizedCrop

from avalanche_sd import load_run
from avalanche_sd.cli import main
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import catalog
from avalanche_sd.models.vit import PretrainedViT, random_crops
from avalanche_sd.streams.classic import CIFAR
from tests.support.data_copies import write_cifar_pickles
from tests.support.runs import assert_same_run, interrupt, results_in

pytestmark = pytest.mark.usefixtures("empty_folder")

TINY = ["model.architecture=test_vit", "model.pretrained=false", "model.size=32"]
SHORT = [*TINY, "benchmark.first_tasks=2", "benchmark.validation=0.25", "train.batch_size=16"]
METHODS = ["frozen", "first-task", "naive", "inflora", "inflora-sd", "gpm", "gpm-sd", "best"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_cifar_pickles(tmp_path_factory.mktemp("data") / "cifar-100-python", (4, 2))


def run(name, data, *more):
    return main(["run", name, *SHORT, *more, "--data", str(data), "--device=cpu"])


@pytest.mark.filterwarnings("ignore:.*CIFAR-100")
@pytest.mark.parametrize("method", METHODS)
def test_a_preset_trains_what_it_says_and_loads(method, data):
    name = f"cifar100-10-vit/{method}"
    assert run(name, data, "train.epochs=1", "model.trained_blocks=2", "--out=out") == 0
    results, trained = results_in("out"), load_run("out")
    assert results["scenario"] == "class-incremental"
    assert results["epochs"] == {"frozen": [0, 0], "first-task": [1, 0]}.get(method, [1, 1])

    config = Config(**documents.load("out/run.yaml"))
    start = catalog.build_model(config, config.benchmark.facts).backbone.state_dict()
    end = trained.model.backbone.state_dict()
    changed = {key.split(".")[-2] for key in start if not torch.equal(start[key], end[key])}
    expected = {"frozen": set(), "inflora": {"qkv"}}
    assert changed == expected.get(method.removesuffix("-sd"), {"qkv", "proj", "fc1", "fc2"})

    examples = catalog.build_benchmark(config, data).test_stream[1].dataset.examples
    inputs, labels, _ = examples.batch(torch.arange(len(examples)))
    accuracy = 100 * (trained(inputs).argmax(1) == labels).float().mean().item()
    assert accuracy == pytest.approx(results["accuracy_matrix"][1][1])


@pytest.mark.filterwarnings("ignore:.*CIFAR-100")
def test_inflora_resumes_within_a_task(data, monkeypatch):
    arguments = "cifar100-10-vit/inflora-sd", data, "train.epochs=2"
    assert run(*arguments, "--out=whole") == 0
    interrupt(monkeypatch, task=2, epoch=2)
    assert [run(*arguments, "--out=broken") for _ in range(2)] == [130, 0]
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("benchmark", ["cifar100-10-vit", "cifar100-10-vit-short"])
def test_all_methods_have_the_same_data_network_and_classifier(benchmark):
    configs = [Config(**documents.load(f"{benchmark}/{method}")) for method in METHODS]
    models = {each.model.model_copy(update={"trained_layers": None}) for each in configs}
    assert len(models) == len({(each.benchmark, each.classifier) for each in configs}) == 1


@pytest.mark.filterwarnings("ignore:.*CIFAR-100")
def test_per_class_keeps_so_many_of_each_class(data):
    words = ["benchmark.per_class={train: 2, valid: null, test: 1}", "benchmark.validation=0"]
    benchmark = catalog.build_benchmark(
        Config(**documents.load("cifar100-10-vit/gpm", words)), data
    )
    assert sorted(map(int, benchmark.train_stream[1].dataset.targets)) == sorted(
        [*range(10, 20)] * 2
    )
    assert sorted(map(int, benchmark.test_stream[9].dataset.targets)) == [*range(90, 100)]


@pytest.mark.parametrize("normalise", [False, True])
def test_the_backbone_gets_the_pixels_that_the_protocol_asks_for(normalise):
    model = PretrainedViT(
        3, CIFAR, architecture="test_vit", size=32, pretrained=False, normalise=normalise
    )
    pixels, seen = torch.rand(2, 3, 32, 32), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in CIFAR)
    model((255 * pixels - mean) / deviation)
    config = model.backbone.pretrained_cfg
    own = [torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std")]
    torch.testing.assert_close(seen[0], (pixels - own[0]) / own[1] if normalise else pixels)


def test_crops_are_distributed_as_torchvisions():
    image, count = torch.empty(3, 1000, 1000), 2000
    boxes = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    top, left, height, width = torch.tensor(boxes).T / 1000
    crops = random_crops(count)
    sides, centres = crops[:, :, :2].diagonal(dim1=1, dim2=2), crops[:, :, 2]
    ours = torch.cat([sides.abs(), (centres + 1 - sides.abs()) / 2], dim=1)
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    expected = torch.stack([width, height, left, top], dim=1).quantile(quantiles, dim=0)
    torch.testing.assert_close(ours.quantile(quantiles, dim=0), expected, atol=0.03, rtol=0)
    assert (sides[:, 0] < 0).float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.architecture=vit_smal_patch16_224", "vit_small_patch16_224"),
        ("model.architecture=hf-hub:someone/something", "timm has no ViT named"),
        ("model.size=40", "multiple of the patch size"),
        ("model.trained_blocks=99", "has only"),
        ("benchmark.scenario=task-incremental", "one head for all classes"),
        ("classifier=false train.epochs=0", "train.epochs"),
    ],
)
def test_bad_settings_are_refused_before_any_data_is_read(words, message, capsys):
    assert run("cifar100-10-vit/gpm", "nowhere", *words.split()) == 2
    assert message in capsys.readouterr().err


def test_a_missing_timm_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert run("cifar100-10-vit/gpm", "nowhere") == 2
    assert "avalanche-sd[timm]" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*CIFAR-100")
def test_compare_keeps_the_controls_apart_and_infloras_own_layers(capsys):
    methods = ["frozen", "first-task", "naive", "inflora"]
    runs = plan(Request("cifar100-10-vit", methods, ["0"], [], ["train.epochs=3"]))
    assert [[each.epochs_of(0), each.epochs_of(1)] for each in runs.values()] == [
        [0, 0],
        [3, 0],
        [3, 3],
        [3, 3],
    ]
    assert [each.model.trained_layers for each in runs.values()] == [None] * 3 + [("qkv",)]
    assert not capsys.readouterr().err


def test_leaving_out_the_last_blocks_other_tokens_changes_no_output_or_gradient():
    import timm

    model = PretrainedViT(3, CIFAR, architecture="test_vit", size=32, pretrained=False)
    whole = timm.create_model("test_vit", num_classes=0, img_size=32)
    whole.load_state_dict(model.backbone.state_dict())
    images, weights, found = torch.randn(4, 3, 32, 32), torch.randn(whole.num_features), []
    for network in (model.backbone, whole):
        (features := network(images)).matmul(weights).sum().backward()
        found.append([features, *(block.attn.qkv.weight.grad for block in network.blocks)])
    torch.testing.assert_close(*found)


def test_a_vit_with_another_kind_of_block_works_too():
    with torch.device("meta"):
        model = PretrainedViT(3, CIFAR, architecture="vit_small_patch16_18x2_224", pretrained=False)
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 3)
