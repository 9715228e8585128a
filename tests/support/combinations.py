"""Fewer cases than a full product of parameters, with every two values still tried together."""

from itertools import combinations, product

import pytest


def in_pairs(**axes):
    """Like a stack of ``parametrize`` marks. Any two values of two parameters meet in some case."""
    values = [list(axis) for axis in axes.values()]
    cases = product(*(range(len(axis)) for axis in values))
    pairs = {case: set(combinations(enumerate(case), 2)) for case in cases}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        best = max(pairs, key=lambda case: len(pairs[case] & missing))
        missing -= pairs[best]
        chosen.append([axis[index] for axis, index in zip(values, best, strict=True)])
    return pytest.mark.parametrize(list(axes), chosen)
