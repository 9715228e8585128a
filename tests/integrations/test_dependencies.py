"""The library agrees with PyTorch, timm, Transformers and Avalanche where a GPU would show it."""

import copy
import subprocess
import sys

import pytest
import torch
from avalanche.training import Naive
from timm.models.beit import Beit
from timm.models.eva import Eva
from timm.models.maxxvit import AttentionCl
from timm.models.swin_transformer_v2 import SwinTransformerV2
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from transformers import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention

from avalanche_sd import (
    FlatMinima,
    InputError,
    Projector,
    SpaceDecoupling,
    WeightMerging,
    load_checkpoint,
    save_checkpoint,
)
from avalanche_sd.experiments.running import machine
from avalanche_sd.experiments.running.baselines import EWC
from avalanche_sd.methods import METHODS
from avalanche_sd.models import MLP
from avalanche_sd.models.vit import PretrainedViT
from avalanche_sd.streams import TensorBatches, permuted_digits
from avalanche_sd.streams.classic import CIFAR
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    build,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    strategy_named,
    through_a_file,
    weights,
)
from tests.support.zoo import Lambda

SMALL = {"img_size": 8, "patch_size": 4, "num_classes": 3, "embed_dim": 48}
#: Each passes the weight of its `qkv` to `F.linear`, and never calls that module.
FUNCTIONAL = {
    "beit": lambda: Beit(**SMALL, depth=1, num_heads=2, init_values=1.0),
    "eva": lambda: Eva(**SMALL, depth=1, num_heads=2),
    "swin": lambda: SwinTransformerV2(**SMALL, depths=(1,), num_heads=(2,), window_size=2),
}


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(2, validation=0.9).train_stream


@pytest.mark.filterwarnings("ignore::avalanche_sd.errors.ProjectionWarning")
@pytest.mark.parametrize("method", ["inflora", "trgp"])
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_weight_that_its_parent_applies_is_adapted_and_scaled(name, method):
    model, tasks = FUNCTIONAL[name](), [random_task(2, (3, 8, 8)) for _ in range(2)]
    for parameter in model.parameters():  # some start at zero, which would stop the gradient
        nn.init.normal_(parameter, std=0.3)
    layer = next(name for name, _ in model.named_modules() if name.endswith("qkv"))
    settings = {"inflora": {"adapt": layer}, "trgp": {"trust": 0.0}}[method]
    projector = Projector(model, method, **EXACT, **settings)
    outputs = []
    for task, batch in enumerate(tasks):
        before = model.get_submodule(layer).weight.detach().clone()
        learn(projector, torch.optim.Adam(model.parameters(), 0.01), [[batch]], task, epochs=5)
        assert relative_change(projector.export(task).get_submodule(layer).weight, before) > 1e-3
        outputs.append(predict(projector.export(task), batch[0]))
    if method == "trgp":
        assert projector.state_dict()["scalings"][1][layer][0].any()

    loaded = Projector(copy.deepcopy(model), method, **EXACT, **settings)
    loaded.load_state_dict(through_a_file(projector.state_dict()))
    for task, (inputs, _) in enumerate(tasks):
        with loaded.task(task):
            assert relative_change(predict(loaded.model, inputs), outputs[task]) < 1e-4


def test_inflora_goes_on_with_its_saved_adapter_where_eigenvectors_have_other_signs(monkeypatch):
    model, task, eigh = small_mlp(), random_task(), torch.linalg.eigh
    twin, projector = copy.deepcopy(model), Projector(model, "inflora")
    projector.attach(optimizer := torch.optim.Adam(model.parameters(), 0.1))
    projector.begin_task([task])
    projector.step(optimizer, loss_on(model, task))

    def other_signs(matrix):
        values, vectors = eigh(matrix)
        return values, vectors * (-1) ** torch.arange(len(values))

    monkeypatch.setattr(torch.linalg, "eigh", other_signs)
    Projector(twin, "inflora").begin_task([task])
    assert not torch.allclose(twin[0].inflora_weight_down, model[0].inflora_weight_down)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(predict(twin, task[0]), predict(model, task[0]))


def gpt2_attention(is_cross):
    config = GPT2Config(n_embd=24, n_head=2, attn_implementation="eager")
    attention = GPT2Attention(config, is_cross_attention=is_cross, layer_idx=0)
    return Lambda(
        lambda self, x: self.inner(x, encoder_hidden_states=x if is_cross else None)[0].mean(1),
        inner=attention,
    )


def around(attention):
    return Lambda(lambda self, x: self.inner(x).mean(1), inner=attention)


@pytest.mark.parametrize(
    ("make", "untouched"),
    [
        (lambda: around(VisionTransformer(embed_dim=24, depth=1, num_heads=2).blocks[0].attn), 24),
        (lambda: around(AttentionCl(24, dim_head=12)), 0),  # it interleaves the three by head
        (lambda: gpt2_attention(is_cross=False), 24),
        (lambda: gpt2_attention(is_cross=True), 0),  # it has only keys and values
    ],
    ids=["vit", "maxvit", "gpt2", "gpt2-cross"],
)
def test_inflora_leaves_out_the_query_only_where_it_knows_the_layout(make, untouched):
    model = make()
    name = "qkv" if hasattr(model.inner, "qkv") else "c_attn"
    before, projector = weights(model), Projector(model, "inflora", adapt=f"inner.{name}")
    batches = [[random_task(4, (5, 24))]]
    learn(projector, torch.optim.Adam(model.parameters(), 0.01), batches, epochs=2)
    is_same = weights(model)[f"inner.{name}.weight"] == before[f"inner.{name}.weight"]
    rows = is_same.all(1 if name == "qkv" else 0)
    assert rows.nonzero()[:, 0].tolist() == list(range(untouched))


def test_a_vit_of_which_only_the_head_would_train_is_refused():
    with pytest.raises(InputError, match=r"only its head.*in_proj"), torch.device("meta"):
        PretrainedViT(4, CIFAR, architecture="vit_pwee_patch16_reg1_gap_256", pretrained=False)


def test_trgp_folds_its_matrices_exactly_under_autocast():
    model = small_mlp()
    projector = Projector(model, "trgp", trust=0.0)
    learn(projector, torch.optim.SGD(model.parameters(), 0.1), [[random_task()]] * 2, epochs=3)
    exact = projector.export(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal_weights(projector.export(1), exact)
    assert not torch.equal(exact[0].weight, model[0].weight)


@pytest.mark.slow
def test_the_users_switch_for_tf32_reaches_cudnn_after_remember():
    """It needs a process in which no switch has been touched, so it cannot be forked."""
    program = """if True:
        import torch
        from avalanche_sd import Projector
        def seen():
            torch.backends.fp32_precision = "ieee"
            values = [torch.backends.cudnn.conv.fp32_precision]
            torch.backends.fp32_precision = "none"
            return [*values, torch.backends.cudnn.conv.fp32_precision]
        before = seen()
        Projector(torch.nn.Conv1d(2, 2, 1)).remember([torch.randn(1, 2, 1)])
        assert seen() == before, (seen(), before)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.filterwarnings("ignore:These layers are full")
def test_a_checkpoint_leaves_the_optimizer_its_options_and_its_rate_tensor(
    digits, tmp_path, device
):
    def strategy(rate, **options):
        model = MLP(256, hidden=[8]).to(device)
        groups = [{"params": layer.parameters()} for layer in (model.fc1, model.fc2)]
        optimizer = torch.optim.Adam(groups, rate, **options)
        return build(strategy_named("gpm"), model, optimizer, device=device)

    saved = strategy(2**-10)
    saved.train(digits[0])
    saved.optimizer.param_groups[1]["lr"] = 0.5
    save_checkpoint(saved, tmp_path / "saved.pt")
    loaded = strategy(
        rate := torch.tensor(2**-10, device=device), fused=True, capturable=device.type == "cuda"
    )
    load_checkpoint(loaded, tmp_path / "saved.pt", digits)
    first, second = loaded.optimizer.param_groups
    assert first["lr"] is rate
    assert [float(rate), float(second["lr"])] == [2**-10, 0.5]
    assert [first["fused"], first["capturable"]] == [True, device.type == "cuda"]
    loaded.train(digits[1])


def test_any_error_of_a_solver_leads_to_the_next_one(monkeypatch):
    model, rows = nn.Linear(12, 4), torch.randn(30, 12) * torch.logspace(0, -2, 12)
    first, second = Projector(model, threshold=0.9), Projector(model, threshold=0.9)
    first.remember([rows])

    def fail(_):
        raise RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR")

    monkeypatch.setattr(torch.linalg, "eigh", fail)
    second.remember([rows])
    torch.testing.assert_close(first.basis("").abs(), second.basis("").abs())


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()], ids=["", "sd"])
@pytest.mark.parametrize("method", METHODS)
def test_the_default_device_changes_nothing(method, decoupling, device):
    """On the CPU, the meta device stands in for a GPU as the default."""
    tasks, start = [[random_task(device=device)] for _ in range(3)], small_mlp().to(device)
    start.insert(1, nn.BatchNorm1d(48).to(device))
    settings = {"trgp": {"trust": 0.0}, "adns": {"head_epochs": 1}}.get(method, {})
    models = copy.deepcopy(start), copy.deepcopy(start)
    for model, default in zip(
        models, ("cpu", "meta" if device.type == "cpu" else "cuda"), strict=True
    ):
        with torch.device(default):
            projector = Projector(model, method, decoupling=decoupling, **settings)
            learn(projector, torch.optim.SGD(model.parameters(), 0.1), tasks)
            projector.load_state_dict(projector.state_dict())
    assert_equal_weights(*models)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_a_strategy_trains_with_cuda_as_the_default_device(method):
    with torch.device("cuda"):
        options = {"extensions": [FlatMinima(), WeightMerging()], "plugins": [TensorBatches()]}
        strategy = build(strategy_named(method), MLP(256), device="cuda", **options)
        strategy.train(permuted_digits(2, validation=0.9).train_stream)
    assert strategy.projector.tasks == 2


def test_ewc_differentiates_a_recurrent_model_without_cudnn(digits, device):
    def forward(self, x):
        seen.append((self.rnn.training, torch.backends.cudnn.enabled))
        return self.head(self.rnn(x.view(-1, 4, 64))[0][:, -1])

    seen = []
    model = Lambda(forward, rnn=nn.GRU(64, 8, batch_first=True), head=nn.Linear(8, 10))
    build(Naive, model.to(device), plugins=[EWC(ewc_lambda=1)], device=device).train(digits[0])
    assert set(seen) == {(True, True), (False, False)}
    assert torch.backends.cudnn.enabled


def test_a_numbered_gpu_becomes_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    for name in ("cpu", "cuda", "cuda:1"):
        machine.make_current(torch.device(name))
    assert chosen == [torch.device("cuda:1")]


def test_a_model_that_trains_on_two_devices_is_refused():
    model = small_mlp()
    model[2].to("meta")
    with pytest.raises(InputError, match="several devices, cpu and meta"):
        Projector(model)
