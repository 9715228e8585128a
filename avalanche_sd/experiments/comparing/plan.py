"""From a benchmark, methods, seeds and a grid to the config of each run."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import is_import_path, short_name
from avalanche_sd.experiments.config.merging import Document, extension_names, merge, nest
from avalanche_sd.experiments.config.method_configs import (
    BASELINES,
    CONTROLS,
    ProjectionConfig,
    UserSettings,
    method_configs,
)
from avalanche_sd.experiments.config.presets import is_config_path, presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.config.user_methods import method_class, resolve_config
from avalanche_sd.methods import METHODS, Method
from avalanche_sd.methods.registry import name_of
from avalanche_sd.utils.variant import Variant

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

    by_method, variants = _documents(request.benchmark, request.methods), {}
    # A key that no method has goes to all, so that validation refuses it with a suggestion.
    keys += dict(fixed)
    unknown = {key for key in keys if not any(_applies(key, d) for d in by_method.values())}
    used = set()
    for method, document in by_method.items():
        for point in product(*([(key, value) for value in values] for key, values in axes)):
            settings, applied = document, set()
            # The list of extensions comes first, since it decides which of their keys apply.
            for key, value in sorted((*fixed, *point), key=lambda x: x[0] != "method.extensions"):
                if _applies(key, settings) or (key in unknown and _remedy(key) is None):
                    settings = merge(settings, nest(key, value))
                    applied.add(key)
            used |= applied
            words = [_folder_name(f"{k}={_text(v)}") for k, v in point if k in applied]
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


def _documents(benchmark: str, methods: Sequence[str]) -> dict[str, Document]:
    """Return each method's config by its folder name. All get the same data and network."""
    known = sorted({name.partition("/")[0] for name in presets()})
    if benchmark in known:
        first = next(filter(None, map(_class_of, methods)), Method)
        baseline = "naive-adam" if methods[0] == "naive-adam" else first.baseline_preset
        reference = documents.load(f"{benchmark}/{baseline}")
    elif is_config_path(Path(benchmark).expanduser()):
        reference = documents.load(benchmark)
    else:
        raise InputError(
            f"{benchmark!r} is neither a benchmark nor a file. {suggest(benchmark, known)}"
        )

    shared: Document = {key: reference[key] for key in ("benchmark", "model") if key in reference}
    by_name: dict[str, Document] = {}
    for method in dict.fromkeys(methods):
        name, own = _own_document(method, benchmark, reference)
        # Which layers train is a part of the method, as InfLoRA trains only those that it adapts.
        layers = own.get("model", {}).get("trained_layers")
        common = merge(shared, {"model": {"trained_layers": layers}}) if layers else shared
        if any(own.get(key) != section for key, section in common.items()):
            if method in BASELINES:  # a baseline has no protocol of its own
                own = reference | {"method": own["method"]}
            elif _is_yaml(method):
                raise InputError(
                    f"{method} sets another benchmark or model than {benchmark}, but all methods "
                    "of a comparison share them. Vary them with --grid, or run each file and "
                    "then use report."
                )
            else:
                message = f"{method} gets the data and network of the others, not its own."
                print(f"Note: {message}", file=sys.stderr)
        if name in by_name:
            raise InputError(f"--methods: two are named {name!r}. Rename one.")
        by_name[name] = own | common
    return by_name


def _own_document(method: str, benchmark: str, reference: Document) -> tuple[str, Document]:
    """Return the folder name and the config of one entry of ``--methods``."""
    if f"{benchmark}/{method}" in presets():
        return method, documents.load(f"{benchmark}/{method}")
    if _is_yaml(method):
        return _folder_name(Path(method).stem), reference | documents.load(method)
    (name, decoupled), kind, theirs = (
        Variant.parse(method),
        _class_of(method),
        _method_of(reference),
    )
    if kind is None and is_import_path(method):  # a whole strategy
        return _folder_name(short_name(method)), reference | {"method": {"name": method}}
    if kind is None and method not in BASELINES | CONTROLS:
        choices = [*method_configs(), *(str(Variant(name, True)) for name in METHODS)]
        raise InputError(f"--methods: unknown method {method!r}. {suggest(method, choices)}")

    document = reference | {"method": theirs if theirs.get("name") == name else {"name": name}}
    if kind is None:
        return method, document
    if is_import_path(name):
        # A user's method trains as the shipped method that it subclasses would, or else as GPM.
        parent = next((name_of(each) for each in kind.__mro__ if each in METHODS.values()), "gpm")
        if theirs.get("name") != name:
            _, document = _own_document(str(Variant(parent, decoupled)), benchmark, reference)
            document = merge(document, {"method": {"name": name}})
        method = _folder_name(str(Variant(short_name(name), decoupled)), distinguished_by=name)
    decoupling = decoupled and (_method_of(document).get("decoupling") or True)
    return method, document | {"method": {**_method_of(document), "decoupling": decoupling}}


def _class_of(method: str) -> type[Method] | None:
    """Return the class of an entry of ``--methods``, if that names a projection method."""
    return None if _is_yaml(method) else method_class(Variant.parse(method).name)


def _is_yaml(method: str) -> bool:
    return method.lower().endswith((".yaml", ".yml"))


def _applies(key: str, document: Document) -> bool:
    """Return whether a key of the grid or an override is one that this config's method has."""
    section, *inside = key.split(".")
    if section != "method" or not inside:
        return True
    method = _method_of(document)
    if inside[0] == "decoupling" and len(inside) > 1:
        return method.get("decoupling") not in (None, False)
    if inside[0] == "extensions" and len(inside) > 1:
        return inside[1] in extension_names(method.get("extensions"))
    if kind := method_class(method.get("name")):
        return inside[0] in {*kind.model_fields, *ProjectionConfig.model_fields}
    baseline = (BASELINES | CONTROLS).get(str(method.get("name")))
    return inside[0] in (baseline.model_fields if baseline else ["arguments"])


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


def _method_of(document: Document) -> Mapping[str, Any]:
    return section if isinstance(section := document.get("method"), dict) else {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _folder_name(text: str, distinguished_by: str = "") -> str:
    """Return a name that is safe on any file system, and differs whenever the arguments do."""
    safe = re.sub(r"[^a-z0-9_.=+-]+", "_", text.lower()).strip(".")[:80]
    if safe == text and text not in ("report", "slurm") and not distinguished_by:
        return text
    digest = hashlib.sha256((text + distinguished_by).encode(errors="replace")).hexdigest()
    return f"{safe}-{digest[:6]}"
