"""The readings of SD that the results page sets against the supplement."""

import json

import pytest
import torch

from avalanche_sd.errors import InputError
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.gpm import GPMMethod
from benchmarks.decoupling.__main__ import measure
from benchmarks.decoupling.readings import READINGS, Layer, Reading
from benchmarks.decoupling.record import record
from benchmarks.decoupling.supplement import TABLE_1, distance


def dimensions(tasks, **reading):
    """Each task is given by its rows."""
    covariances = [Covariance.of(torch.tensor(rows, dtype=torch.float64)) for rows in tasks]
    return list(
        Layer("layer", covariances, GPMMethod(threshold=1.0)).dimensions(Reading(**reading))
    )


@pytest.mark.parametrize("accumulate", [False, True])
def test_recorded_covariances_give_the_dimensions_of_the_run_itself(accumulate, tmp_path):
    # At the usual threshold, permuted tasks share no direction.
    settings = ["method.threshold=0.999", f"method.decoupling.accumulate={accumulate}"]
    settings.append("method.decoupling.min_cosine=0.999")
    assert record(tmp_path, ["digits/gpm-sd", *settings, "--device", "cpu"]) == 0
    by_task = json.loads((tmp_path / "results.json").read_text())["dimensions"][1:]
    expected = [
        [[layer[key] for key in ("R", "R_hat", "I", "I_hat")] for layer in layers.values()]
        for layers in by_task
    ]
    measured = measure(tmp_path)["readings"][READINGS.index(Reading(accumulate=accumulate))]
    torch.testing.assert_close(torch.tensor(measured["dimensions"]), torch.tensor(expected).mean(1))
    assert measured["dimensions"][-1][2] > 0


def test_a_mixture_of_two_tasks_meets_their_sum_but_neither_of_them():
    tasks = [[[1, 0, 0]], [[0, 1, 0]], [[1, 1, 0]]]
    assert dimensions(tasks)[-1] == [1, 1, 1, 1]
    assert dimensions(tasks, pairwise=True)[-1] == [2, 2, 0, 0]


def test_trgp_takes_every_old_direction_that_a_task_touches():
    tasks = [[[1, 0, 0]], [[1, 1, 0]]]
    assert dimensions(tasks) == [[2, 2, 0, 0]]
    assert dimensions(tasks, task_space="trgp") == [[1, 1, 1, 1]]


def test_a_weak_part_is_dropped_when_epsilon_is_of_the_whole():
    tasks = [[[10, 0, 0], [0, 1, 0]], [[1, 0, 0]]]
    assert dimensions(tasks) == [[1, 1, 1, 1]]
    assert dimensions(tasks, epsilon_of="whole") == [[1, 0, 1, 1]]


def test_the_distance_is_a_mean_over_all_figures():
    assert distance([(152 + 30, 104 - 6, 7, 6), *TABLE_1[1:]]) == 1


def test_a_folder_without_covariances_is_refused(tmp_path):
    with pytest.raises(InputError, match="no finished run"):
        measure(tmp_path)
