import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_sd.engine.batches.sampling import Indexed, sample
from tests.support.algebra import seeds


def drawn(source, count, seed):
    return torch.cat(list(sample(source, count, np.random.default_rng(seed)))).tolist()


@given(seeds, st.integers(1, 60), st.integers(1, 70), st.integers(1, 20))
def test_a_stream_and_a_data_set_give_the_same_distinct_examples(seed, size, count, batch_size):
    examples = torch.arange(size)
    streamed = drawn(examples.split(batch_size), count, seed)
    assert len(streamed) == len(set(streamed)) == min(size, count)
    assert streamed == drawn(Indexed(examples, batch_size, torch.stack), count, seed)


def test_every_example_is_as_likely_as_any_other():
    """Avalanche sorts its data by class, so the first examples would not do."""
    picks = [pick for seed in range(400) for pick in drawn(torch.arange(20).split(6), 5, seed)]
    assert np.abs(np.bincount(picks) - 100).max() < 35  # four standard deviations


def test_the_parts_of_an_example_stay_together():
    batches = [{"x": x, "y": [-x], "flag": True} for x in torch.arange(50).split(7)]
    chosen = list(sample(batches, 15, np.random.default_rng(0)))
    assert [len(batch["x"]) for batch in chosen] == [8, 7]
    assert all(torch.equal(batch["x"], -batch["y"][0]) and batch["flag"] for batch in chosen)


def test_batches_of_different_shapes_are_not_joined():
    batches = [torch.zeros(4, length) for length in (3, 5, 3)]
    chosen = sample(batches, 100, np.random.default_rng(0))
    assert sorted(batch.shape for batch in chosen) == [(4, 3), (4, 3), (4, 5)]


def test_a_source_may_reuse_its_buffer():
    def source():
        buffer = torch.empty(4, dtype=torch.long)
        for part in torch.arange(12).split(4):
            yield buffer.copy_(part)

    assert sorted(drawn(source(), 100, 0)) == list(range(12))
