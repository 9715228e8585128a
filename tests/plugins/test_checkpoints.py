"""A strategy that is saved and loaded between experiences goes on as if nothing had happened."""

import numpy as np
import pytest
import torch
from avalanche.training import Cumulative, LwF, Naive, Replay
from avalanche.training.plugins import EvaluationPlugin, EWCPlugin, LRSchedulerPlugin
from torch.optim import AdamW

from avalanche_sd import (
    GPM,
    TRGPSD,
    AdNS,
    InputError,
    SpaceDecoupling,
    load_checkpoint,
    save_checkpoint,
)
from avalanche_sd.metrics import AccuracyMatrix
from avalanche_sd.models import MLP
from avalanche_sd.streams import permuted_digits
from tests.support.scenarios import MultiHead, online, stream
from tests.support.training import assert_equal_weights, build, small_mlp


def fresh(kind, seed=0, **options):
    torch.manual_seed(seed)
    model, evaluator = MultiHead(), EvaluationPlugin(AccuracyMatrix("train"))
    optimizer = AdamW(model.parameters(), 0.01)
    return build(kind, model, optimizer, train_mb_size=2, evaluator=evaluator, **options)


@pytest.mark.parametrize("kind", [Naive, GPM, TRGPSD, AdNS])
def test_it_goes_on_bit_for_bit_with_grown_heads_and_adams_moments(kind, tmp_path):
    tasks, file = stream(True, True), tmp_path / "new" / "strategy.pt"
    whole = fresh(kind)
    assert load_checkpoint(whole, file, tasks) == 0
    for experience in tasks:
        if experience.current_experience == 2:
            save_checkpoint(whole, file)
        whole.train(experience)
        whole.eval(tasks[: experience.current_experience + 1])

    resumed = fresh(kind, seed=1)
    assert load_checkpoint(resumed, file, tasks) == 2
    resumed.train(tasks[2])
    resumed.eval(tasks)
    assert_equal_weights(resumed.model, whole.model)
    assert resumed.evaluator.metrics[0].result() == whole.evaluator.metrics[0].result()
    assert resumed.clock.train_iterations == whole.clock.train_iterations


def test_what_it_cannot_hold_is_named(tmp_path):
    for kind, options, path in [
        (Replay, {"mem_size": 4}, r"ReplayPlugin\.storage_policy"),
        (Cumulative, {}, r"Cumulative\.dataset"),
        (LwF, {"alpha": 1, "temperature": 2}, r"LwFPlugin\.lwf\.prev_model"),
    ]:
        strategy = fresh(kind, **options)
        strategy.train(stream(True, True)[0])
        with pytest.raises(InputError, match=f"cannot hold {path}.*state_dict"):
            save_checkpoint(strategy, tmp_path / "other.pt")
    assert not list(tmp_path.iterdir())
    strategy = fresh(GPM)
    strategy.train(online(stream(True, True), 2, True)[0])
    with pytest.raises(InputError, match="yet to remember"):
        save_checkpoint(strategy, tmp_path / "online.pt")


@pytest.mark.parametrize(
    "other", [lambda: build(GPM, small_mlp()), lambda: fresh(Naive), lambda: fresh(AdNS)]
)
def test_another_strategy_is_refused(other, tmp_path):
    strategy, tasks = fresh(GPM), stream(True, True)
    strategy.train(tasks[0])
    save_checkpoint(strategy, tmp_path / "gpm.pt")
    with pytest.raises(InputError, match=r"gpm\.pt does not fit this strategy"):
        load_checkpoint(other(), tmp_path / "gpm.pt", tasks)


@pytest.mark.parametrize("kind", [Naive, TRGPSD])
def test_heads_that_evaluation_has_grown_are_grown_again(kind, tmp_path):
    tasks, whole, resumed = stream(True, True), fresh(kind), fresh(kind, seed=1)
    whole.train(tasks[0])
    whole.eval(tasks)
    save_checkpoint(whole, tmp_path / "strategy.pt")
    whole.train(tasks[1:])
    assert load_checkpoint(resumed, tmp_path / "strategy.pt", tasks) == 1
    resumed.train(tasks[1:])
    assert_equal_weights(resumed.model, whole.model)


def test_numpy_scalars_as_settings_load_again(tmp_path):
    strategy, resumed, tasks = fresh(GPM), fresh(GPM), stream(True, True)
    strategy.optimizer.param_groups[0] |= {"lr": np.float64(0.5), "betas": (np.float32(0.5), 0.9)}
    strategy.train(tasks[0])
    save_checkpoint(strategy, tmp_path / "strategy.pt")
    load_checkpoint(resumed, tmp_path / "strategy.pt", tasks)
    assert resumed.optimizer.param_groups[0]["betas"] == (0.5, 0.9)


class Annealing(TRGPSD):
    """A strategy with state of its own."""

    def __init__(self, **options):
        super().__init__(**options)
        self.factor = torch.ones(())

    def criterion(self):
        self.factor = self.factor * 0.99 if self.is_training else self.factor
        return self.factor * super().criterion()


def test_the_state_of_other_plugins_and_of_the_strategy_goes_on(tmp_path):
    def make():
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := MLP(256)).parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        plugins = [EWCPlugin(50), LRSchedulerPlugin(scheduler, False, False)]
        return build(Annealing, model, optimizer, plugins=plugins)

    tasks, whole, resumed = permuted_digits(3, validation=0.9).train_stream, make(), make()
    whole.train(tasks[0])
    save_checkpoint(whole, tmp_path / "strategy.pt")
    whole.train(tasks[1:])
    load_checkpoint(resumed, tmp_path / "strategy.pt", tasks)
    resumed.train(tasks[1:])
    assert_equal_weights(resumed.model, whole.model)
    assert resumed.factor == whole.factor < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2}, "lr was 0.1 and is 0.2"),
        ({"threshold": 0.5}, "threshold was 0.97 and is 0.5"),
        ({"decoupling": SpaceDecoupling(min_cosine=0.9)}, "decoupling was"),
        ({"train_epochs": 2}, "train_epochs was 1 and is 2"),
        ({"data": 1}, "the stream has other data"),
    ],
)
def test_other_settings_or_data_are_refused_before_anything_is_loaded(change, message, tmp_path):
    def start(lr=0.1, data=0, **options):
        optimizer = torch.optim.SGD((model := MLP(256)).parameters(), lr=lr)
        tasks = permuted_digits(2, validation=0.9, seed=data).train_stream
        return build(TRGPSD, model, optimizer, **options), tmp_path / "strategy.pt", tasks

    strategy, file, tasks = start()
    strategy.train(tasks[0])
    save_checkpoint(strategy, file)
    assert load_checkpoint(*start()) == 1
    other = start(**change)
    with pytest.raises(InputError, match=message):
        load_checkpoint(*other)
    assert other[0].projector.tasks == 0


@pytest.mark.parametrize("kind", [Naive, GPM])
def test_the_record_of_the_data_outlasts_a_resumption(kind, tmp_path):
    own, other = (permuted_digits(2, validation=0.9, seed=seed).train_stream for seed in (0, 1))
    file = tmp_path / "strategy.pt"
    for experience in own:
        load_checkpoint(strategy := build(kind, MLP(256)), file, own)
        strategy.train(experience)
        save_checkpoint(strategy, file)
    for mixed in ([other[0], own[1]], [own[0], other[1]]):
        with pytest.raises(InputError, match="other data"):
            load_checkpoint(build(kind, MLP(256)), file, mixed)


class Helper:
    pass


@pytest.mark.parametrize(
    "value", [Helper(), lambda: None, np.ones(2)], ids=["object", "code", "array"]
)
def test_what_could_not_be_loaded_is_not_saved(value, tmp_path):
    tasks, file = stream(True, True), tmp_path / "strategy.pt"
    (strategy := fresh(GPM)).train(tasks[0])
    save_checkpoint(strategy, file)
    strategy.train(tasks[1])
    next(iter(strategy.optimizer.state.values()))["extra"] = value
    with pytest.raises(InputError, match=r"was not written.*only tensors and plain data"):
        save_checkpoint(strategy, file)
    assert load_checkpoint(fresh(GPM), file, tasks) == 1


def test_a_task_that_was_interrupted_is_not_saved(tmp_path):
    tasks, strategy = stream(True, True), fresh(TRGPSD)
    strategy.train(tasks[0])
    strategy.criterion = lambda: 1 / strategy.clock.train_exp_iterations * strategy.mb_output.sum()
    strategy.clock.train_exp_iterations = 1  # it is 0 again once the task has begun
    with pytest.raises(ZeroDivisionError):
        strategy.train(tasks[1])
    with pytest.raises(InputError, match="still open"):
        save_checkpoint(strategy, tmp_path / "strategy.pt")
