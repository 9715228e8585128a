"""Any sequence of public calls keeps the guarantee, and a call that fails changes nothing."""

import copy
import pickle
from itertools import product

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.optim import SGD, Adam

from avalanche_sd import InputError, NumericalError, Projector, SpaceDecoupling
from avalanche_sd.engine.lifecycle import MOVES, Phase
from avalanche_sd.methods import METHODS, Extension
from avalanche_sd.utils.nested import map_tensors
from tests.support.training import (
    EXACT,
    loss_on,
    predict,
    random_task,
    relative_change,
    traces,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:These layers are full")
CALLS = ["begin_task", "step", "end_task", "remember"]
HARD = (
    SpaceDecoupling(stability_epsilon=0, plasticity_epsilon=0, stability_zeta=0, plasticity_zeta=0),
    SpaceDecoupling(stability_epsilon=1, plasticity_epsilon=1, stability_zeta=0, plasticity_zeta=0),
)
#: More would span all of a layer's inputs, of which Adam-NSCL then frees the weakest.
MOST_TASKS = 8
NULL_SPACE = {"ratio": 1, "floor": 1e-12, "hold_norms": True}
#: Under these, each method keeps old outputs exactly.
SETTINGS = {
    "gpm": EXACT,
    "trgp": EXACT | {"trust": 0.0},
    "inflora": EXACT,
    "adam-nscl": NULL_SPACE,
}


def network():
    layers = nn.Linear(24, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 3)
    return nn.Sequential(*layers)


def full_step(projector, optimizer, task, label):
    optimizer.zero_grad()
    with projector.task(label, task):
        output = projector.model.train()(task[0])
        (nn.functional.cross_entropy(output, task[1]) + projector.penalty(task, output)).backward()
    optimizer.step()


def test_the_table_has_every_pair_of_phase_and_call():
    assert set(MOVES) == set(product(Phase, CALLS))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("before", [[], ["begin_task"], ["begin_task", "end_task"]], ids=len)
@pytest.mark.parametrize("method", METHODS)
def test_each_call_in_each_phase_works_or_names_the_missing_one(method, before, call):
    refused = {
        ("trgp", 0, "step"): "begin_task",
        ("adns", 0, "step"): "begin_task",
        ("inflora", 0, "step"): "begin_task",
        ("inflora", 1, "remember"): "end_task",
        ("inflora", 2, "step"): "begin_task",
    }
    model, task = network(), random_task()
    projector, optimizer = Projector(model, method), SGD(model.parameters(), 0.1)
    projector.remember([random_task()])
    projector.attach(optimizer)

    def make(name):
        if name == "step":
            full_step(projector, optimizer, task, 1)
        else:
            getattr(projector, name)([task])

    for name in before:
        make(name)
    start = predict(projector.export(int(bool(before)))[:1], task[0])
    if remedy := refused.get((method, len(before), call)):
        with pytest.raises(InputError, match=remedy):
            make(call)
        return
    make(call)
    assert projector.tasks == 1 + (call == "remember")
    if call == "step":
        assert not torch.equal(predict(model[:1], task[0]), start)


def test_an_inflora_task_that_begins_again_learns_again():
    model, task = network(), random_task()
    projector, optimizer = Projector(model, "inflora"), SGD(model.parameters(), 0.1)
    projector.attach(optimizer)
    for _ in range(2):
        before = weights(model)["0.weight"]
        projector.begin_task([task])
        full_step(projector, optimizer, task, 0)
        assert torch.equal(model[0].weight, before)
        projector.end_task([task])
        assert not torch.equal(model[0].weight, before)


class Failing(Extension):
    """Runs after the method's own extensions, and fails in the hook that ``FAILS`` holds."""

    def needs_calls(self, context):
        return False

    def begin_task(self, task):
        _fail("begin_task")

    def end_task(self, task):
        _fail("end_task")

    def remember(self, task):
        _fail("remember")
        return {}


FAILS = set()


def _fail(hook):
    if hook in FAILS:
        raise KeyboardInterrupt


class Calls(RuleBasedStateMachine):
    method: str

    @initialize(decoupled=st.booleans(), adam=st.booleans(), may_fail=st.booleans())
    def build(self, decoupled, adam, may_fail):
        torch.manual_seed(0)
        decoupling = HARD[self.method != "adam-nscl"] if decoupled else None
        extensions = [Failing()] * may_fail
        self.projector = Projector(
            network(),
            self.method,
            decoupling=decoupling,
            extensions=extensions,
            **SETTINGS[self.method],
        )
        self.kind, self.task, self.remembered = Adam if adam else SGD, random_task(2), []
        self.attach(is_new=True)

    @property
    def model(self):
        return self.projector.model

    def attempt(self, call):
        """Return whether the call succeeded. If it did not, nothing may have changed."""

        def everything():
            projector = self.projector
            tensors = [weights(self.model), projector.state_dict()]
            with projector.task(projector.tasks):
                tensors.append(predict(self.model, self.task[0]))
            return map_tensors(torch.Tensor.tolist, tensors), projector.trust_regions()

        before = everything()
        try:
            call()
        except (InputError, NumericalError, KeyboardInterrupt):
            assert everything() == before
            return False
        finally:
            FAILS.clear()
        return True

    @rule(is_new=st.booleans())
    def attach(self, is_new):
        if is_new:
            self.optimizer = self.kind(self.model.parameters(), 0.02)
        self.projector.attach(self.optimizer)
        self.is_attached = True

    @rule()
    def detach(self):
        self.projector.detach()
        self.is_attached = False
        assert traces(self.model) == traces(network())

    @rule(
        name=st.sampled_from(["begin_task", "end_task", "remember"]),
        fault=st.sampled_from([None, None, None, "nan", "empty", "interrupt"]),
    )
    def call(self, name, fault):
        (x, y), label = self.task, self.projector.tasks
        if label >= MOST_TASKS:
            return
        batches = {"nan": [(x * torch.nan, y)], "empty": []}.get(fault, [self.task])
        FAILS.update([name] * (fault == "interrupt"))
        if self.attempt(lambda: getattr(self.projector, name)(batches)) and name == "remember":
            self.remembered.append((x, predict(self.projector.export(label), x)))
            self.task = random_task(2)

    @precondition(lambda self: self.is_attached)
    @rule(is_whole=st.booleans())
    def step(self, is_whole):
        def short():
            self.optimizer.zero_grad()
            loss_on(self.model.eval(), self.task).backward()
            self.optimizer.step()

        def whole():
            self.optimizer.zero_grad()
            with self.projector.task(self.projector.tasks):
                loss = loss_on(self.model.eval(), self.task) + self.projector.penalty()
            self.projector.step(self.optimizer, loss)

        self.attempt(whole if is_whole else short)

    @precondition(lambda self: self.is_attached and self.projector.tasks < MOST_TASKS)
    @rule()
    def learn_a_whole_task(self):
        self.call("begin_task", None)
        before = weights(self.model)
        self.step(is_whole=True)
        assert any(not torch.equal(now, before[name]) for name, now in weights(self.model).items())
        self.call("end_task", None)
        tasks = self.projector.tasks
        self.call("remember", None)
        assert self.projector.tasks == tasks + 1

    @rule(is_damaged=st.booleans())
    def load(self, is_damaged):
        state = self.projector.state_dict() | ({"labels": [7] * 99} if is_damaged else {})
        assert self.attempt(lambda: self.projector.load_state_dict(state)) != is_damaged

    @rule(pickles=st.booleans())
    def go_on_with_a_copy(self, pickles):
        original = self.projector
        self.projector = (
            pickle.loads(pickle.dumps(original)) if pickles else copy.deepcopy(original)
        )
        self.attach(is_new=True)

    @invariant()
    def remembered_outputs_stay(self):
        for label, (inputs, outputs) in enumerate(self.remembered):
            with self.projector.task(label):
                assert relative_change(predict(self.model, inputs), outputs) < 1e-4


@pytest.mark.parametrize("method", SETTINGS)
def test_random_calls_keep_the_guarantee(method):
    machine = type("Calls", (Calls,), {"method": method})
    quick = settings(max_examples=10, stateful_step_count=20, phases=["generate"])  # no shrinking
    run_state_machine_as_test(machine, settings=quick)
