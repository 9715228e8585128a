"""Labels each row of a table with its method, and the settings that tell it from similar rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from avalanche_sd.experiments.reports.groups import (
    AS_PUBLISHED,
    Group,
    defines_data_or_model,
    short_key,
)
from avalanche_sd.experiments.titles import title_of


def label_all(groups: Sequence[Group]) -> None:
    in_table = {key for group in groups for key in group.differences(groups[0])}
    in_method = _varying(groups, lambda group: (group.method, group.data_and_model))
    in_peers = _varying(groups, lambda g: (g.method, g.data_and_model, *g.extensions))
    titles = Counter(map(title_of, {group.method for group in groups}))
    for group, of_method, of_peers in zip(groups, in_method, in_peers, strict=True):
        keys = {
            key
            for key, value in group.settings.items()
            if key in of_peers
            or (key in of_method and not key.startswith(("method.extensions", "extension.")))
            or (key in in_table and defines_data_or_model(key))
            or value != AS_PUBLISHED.get(key, value)
        }
        if titles[title_of(group.method)] > 1:  # a user's class has the name of a shipped method
            keys.add("method.name")
        group.label = _label(group, keys)


def _varying(groups: Sequence[Group], kind: Callable[[Group], Hashable]) -> list[set[str]]:
    """Return for each group the keys whose values vary among the groups of its kind."""
    first: dict[Hashable, Group] = {}
    keys: dict[Hashable, set[str]] = defaultdict(set)
    for group in groups:
        keys[kind(group)].update(group.differences(first.setdefault(kind(group), group)))
    return [keys[kind(group)] for group in groups]


def _label(group: Group, keys: set[str]) -> str:
    # Values that were chosen have a column of their own, so a label suits every benchmark.
    tuned = group.choice.edges.keys() if group.choice else set()
    details = [
        f"tuned {short_key(key)}" if key in tuned else group.describe(key)
        for key in group.settings
        if key in keys and key != "plugins"
    ]
    plugins = group.settings.get("plugins") or ()
    if "plugins" in keys:
        details += [f"{k}={v}" for plugin in plugins for k, v in plugin["arguments"].items()]
        details += [f"code={plugin['code']}" for plugin in plugins if plugin.get("code")]
    title = " + ".join([title_of(group.method), *group.additions])
    return f"{title} ({', '.join(details)})" if details else title
