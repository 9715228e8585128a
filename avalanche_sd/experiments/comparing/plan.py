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
from avalanche_sd.experiments.config.documents import Document
from avalanche_sd.experiments.config.imports import is_import_path, short_name
from avalanche_sd.experiments.config.method_configs import BASELINES, method_configs
from avalanche_sd.experiments.config.presets import is_config_path, presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod

MOST_RUNS = 10_000


class Request(NamedTuple):
    #: A benchmark of the presets, or a config file.
    benchmark: str
    #: Each a name, a config file or an import path.
    methods: Sequence[str]
    #: Each a number or a range such as ``0-4``.
    seeds: Sequence[str]
    #: Each ``key=first,second,...``.
    grid: Sequence[str]
    overrides: Sequence[str]


def plan(request: Request) -> dict[str, Config]:
    """By the run's folder, one seed after another, so that early results already compare."""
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
    for key, _ in (*fixed, *axes):
        if key.startswith("method.decoupling.") and not any(
            _applies(key, d) for d in by_method.values()
        ):
            raise InputError(f"{key}: none of these methods has SD. Add one, such as gpm-sd.")
    for method, document in by_method.items():
        # If no method has a key, all get it, and the error suggests the nearest.
        own = {
            key
            for key, _ in (*fixed, *axes)
            if _applies(key, document) or not any(_applies(key, d) for d in by_method.values())
        }
        for point in product(*([(key, v) for v in values] for key, values in axes if key in own)):
            settings = document
            for key, value in (*fixed, *point):
                if key in own:
                    settings = documents.merge(settings, documents.nest(key, value))
            name = "/".join([method, *(_folder_name(f"{k}={_text(v)}") for k, v in point)])
            try:
                variants[name] = Config(**settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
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
    """By folder name. All have the data and the network of one reference."""
    known = sorted({name.partition("/")[0] for name in presets()})
    if benchmark in known:
        ours = (METHODS.get(method.removesuffix("-sd")) for method in methods)
        is_null_space = issubclass(next(filter(None, ours), object), AdamNSCLMethod)
        family = "naive-adam" if is_null_space or methods[0] == "naive-adam" else "naive"
        reference = documents.load(f"{benchmark}/{family}")
    elif is_config_path(Path(benchmark).expanduser()):
        reference = documents.load(benchmark)
    else:
        raise InputError(
            f"{benchmark!r} is neither a benchmark nor a file. {suggest(benchmark, known)}"
        )

    shared = {key: reference[key] for key in ("benchmark", "model") if key in reference}
    by_name: dict[str, Document] = {}
    for method in dict.fromkeys(methods):
        name, own = _own_document(method, benchmark, reference)
        if any(own.get(key) != section for key, section in shared.items()):
            if method in BASELINES:  # which has no protocol of its own
                own = reference | {"method": own["method"]}
            else:
                message = f"{method} gets the data and network of the others, not its own."
                print(f"Note: {message}", file=sys.stderr)
        if name in by_name:
            raise InputError(f"--methods: two are named {name!r}. Rename one.")
        by_name[name] = own | shared
    return by_name


def _own_document(method: str, benchmark: str, reference: Document) -> tuple[str, Document]:
    if f"{benchmark}/{method}" in presets():
        return method, documents.load(f"{benchmark}/{method}")
    if method.lower().endswith((".yaml", ".yml")):
        return _folder_name(Path(method).stem), reference | documents.load(method)
    if is_import_path(method):
        return _folder_name(short_name(method)), reference | {"method": {"name": method}}
    choices = [*method_configs(), *(f"{name}-sd" for name in METHODS)]
    if method not in choices:
        raise InputError(f"--methods: unknown method {method!r}. {suggest(method, choices)}")
    name, theirs = method.removesuffix("-sd"), _method_of(reference)
    section: Document = dict(theirs) if theirs.get("name") == name else {"name": name}
    if name in METHODS:
        section["decoupling"] = name != method and (section.get("decoupling") or True)
    return method, reference | {"method": section}


def _applies(key: str, document: Document) -> bool:
    """A method's setting goes to the methods that have it, and one of SD's to those with SD."""
    section, *inside = key.split(".")
    if section != "method" or not inside:
        return True
    method = _method_of(document)
    kind = method_configs().get(str(method.get("name")))
    if inside[0] == "decoupling" and len(inside) > 1:
        return method.get("decoupling") not in (None, False)
    return inside[0] in (kind.model_fields if kind else ["arguments"])


def _method_of(document: Document) -> Mapping[str, Any]:
    return section if isinstance(section := document.get("method"), dict) else {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _folder_name(text: str) -> str:
    """Safe on any file system, and different for different texts."""
    safe = re.sub(r"[^a-z0-9_.=+-]+", "_", text.lower()).strip(".")[:80]
    if safe == text and text not in ("report", "slurm"):
        return text
    return f"{safe}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"
