"""Expands the methods, the grid and the seeds of a comparison into the config of each run."""

import json
import re
from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.comparing.entries import entries, keys_of, section_of
from avalanche_sd.experiments.comparing.job import folder_name
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.merging import Document, extension_names, merge, nest
from avalanche_sd.experiments.config.method_configs import UserSettings
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.config.user_methods import resolve_config

MOST_RUNS = 10_000


class Request(NamedTuple):
    """The arguments of ``compare``, as the user typed them."""

    #: A benchmark of the presets, or a config file.
    benchmark: str
    #: Each is a name, a config file or an import path.
    methods: Sequence[str]
    #: Each is a number or a range such as ``0-4``.
    seeds: Sequence[str]
    #: Each is ``key=first,second,...``.
    grid: Sequence[str]
    overrides: Sequence[str]


def plan(request: Request) -> dict[str, Config]:
    """Return the config of each run, by the path of its folder.

    All methods run on one seed before any runs on the next, so early results can be compared.
    """
    axes = [documents.parse_override(text, many=True) for text in request.grid]
    fixed = [documents.parse_override(text) for text in request.overrides]
    keys, seeds = [key for key, _ in axes], _seeds(request.seeds)
    for key, values in axes:
        if not values or keys.count(key) > 1 or key in dict(fixed):
            raise InputError(f"--grid: set {key} once, with all its values: {key}=first,second.")
    if {"seed", "method.name"} & {*keys, *dict(fixed)}:
        raise InputError("Choose the seeds with --seeds, and the methods with --methods.")
    count = len(request.methods) * sum(map(len, seeds)) * prod(len(values) for _, values in axes)
    if count > MOST_RUNS:
        raise InputError(f"That makes more than {MOST_RUNS:,} runs. Narrow the grid or the seeds.")

    keys += dict(fixed)
    by_method = entries(request.benchmark, request.methods, "train.optimizer" in keys)
    # A key that no method has goes to all, so that validation refuses it with a suggestion.
    unknown = {key for key in keys if not any(_applies(key, d) for d in by_method.values())}
    used, variants = set(), {}
    for method, document in by_method.items():
        for point in product(*([(key, value) for value in values] for key, values in axes)):
            settings, applied = document, set()
            # The list of extensions comes first, since it decides which of their keys apply.
            for key, value in sorted((*fixed, *point), key=lambda x: x[0] != "method.extensions"):
                if _applies(key, settings) or (key in unknown and _remedy(key) is None):
                    settings = merge(settings, nest(key, value))
                    applied.add(key)
            used |= applied
            words = [folder_name(f"{k}={_text(v)}") for k, v in point if k in applied]
            name = "/".join([method, *words])
            try:
                config = resolve_config(settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
            variants[name + _code_suffix(config)] = config
    for key in keys:
        if key not in used:
            raise InputError(f"{key}: none of these methods has {_remedy(key)}.")
    return {
        f"{name}/seed{seed}": config.model_copy(update={"seed": seed})
        for span in seeds
        for seed in span
        for name, config in variants.items()
    }


def _seeds(words: Sequence[str]) -> list[range]:
    spans = []
    for word in words:
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", word)
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0))
        if not spans[-1] or spans[-1].stop > 2**32:
            raise InputError(
                f"--seeds: {word!r} should be a number below 2³², or a range like 0-4."
            )
    return spans


def _applies(key: str, document: Document) -> bool:
    """Return whether a key of the grid or an override is one that this config's method has."""
    section, *inside = key.split(".")
    if section != "method" or not inside:
        return True
    method = section_of(document)
    if inside[0] == "decoupling" and len(inside) > 1:
        return method.get("decoupling") not in (None, False)
    if inside[0] == "extensions" and len(inside) > 1:
        return inside[1] in extension_names(method.get("extensions"))
    return inside[0] in keys_of(method.get("name"))


def _remedy(key: str) -> str | None:
    """Return what a method must have for a key inside SD's or an extension's section to apply."""
    if key.startswith("method.decoupling."):
        return "SD. Add one, such as gpm-sd"
    if key.startswith("method.extensions."):
        return "that extension. List it in method.extensions, as an override or in the grid"
    return None


def _code_suffix(config: Config) -> str:
    """Return a folder level for the user's code, so that editing it starts new runs."""
    sections = [config.method, *getattr(config.method, "extensions", ())]
    digests = [each.code for each in sections if isinstance(each, UserSettings)]
    return f"/code={'+'.join(map(str, digests))}" if digests else ""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
