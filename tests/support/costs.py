"""Observers of work and memory, which results alone do not show."""

import copy
from contextlib import contextmanager

import pytest
import torch

from avalanche_sd.engine.enforcement.input_side import InputSide


@contextmanager
def watching_the_fast_path():
    """Lists, for each gradient expected on the input side, whether it came out constrained."""
    taken, finish = [], InputSide.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InputSide, "finish", lambda *a: taken.append(finish(*a)) or taken[-1])
        yield taken


def bytes_held_by(owner):
    """The memory of all the tensors that an object keeps alive, including what a view hides."""
    copies = {}
    copy.deepcopy(owner, copies)
    storages = (each.untyped_storage() for each in copies.values() if torch.is_tensor(each))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
