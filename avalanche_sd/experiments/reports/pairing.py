"""Finds the base of each row of a table, over which its gain is shown."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.utils.variant import Variant

#: A row is compared with at most this many candidates for each seed, however large the grid is.
_FEW = 16


def pair_all(groups: Sequence[Group], chosen: str | None) -> None:
    """Give each group the most similar one of the ``chosen`` method as its base.

    By default that is its own method without extensions, or else without SD, or else Naive.
    """
    pools: dict[tuple[str, str, int], _Pool] = defaultdict(_Pool)
    for group in groups:
        for seed in () if group.additions else group.by_seed:
            pools[group.method, group.data_and_model, seed].groups.append(group)
    for group in groups:
        own = [group.method] if group.extensions else []
        methods = [*own, Variant.parse(group.method).name] if group.has_sd else own
        group.base = None
        for method in [chosen] if chosen else [*methods, "naive"]:
            if group.base is None and (method != group.method or group.additions):
                found = (pools[method, group.data_and_model, seed] for seed in group.by_seed)
                near = [other for pool in found for other in pool.near(group)]
                group.base = min(near, key=lambda x: len(group.differences(x)), default=None)


class _Pool:
    """Candidates for a base, in a tree that branches on one setting at each level."""

    def __init__(self, groups: Sequence[Group] = (), used: frozenset[str] = frozenset()) -> None:
        self.groups, self._used = list(groups), used

    def near(self, group: Group) -> list[Group]:
        """Return a few candidates, which agree with the group on each setting where some do."""
        if len(self.groups) <= _FEW or self._branches is None:
            return self.groups[:_FEW]
        key, by_value, any_value = self._branches
        return by_value.get(repr(group.settings.get(key)), any_value).near(group)

    @cached_property
    def _branches(self) -> "tuple[str, dict[str, _Pool], _Pool] | None":
        varying = {key for each in self.groups for key in each.differences(self.groups[0])}
        if (key := min(varying - self._used, default=None)) is None:
            return None
        used = self._used | {key}
        by_value: dict[str, _Pool] = defaultdict(lambda: _Pool((), used))
        for each in self.groups:
            by_value[repr(each.settings.get(key))].groups.append(each)
        return key, by_value, _Pool(self.groups, used)
