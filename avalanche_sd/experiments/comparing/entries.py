"""Gives each entry of ``compare --methods`` its config."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.comparing.job import folder_name
from avalanche_sd.experiments.config import documents, presets
from avalanche_sd.experiments.config.documents import Source
from avalanche_sd.experiments.config.imports import is_import_path, short_name
from avalanche_sd.experiments.config.merging import Document, merge
from avalanche_sd.experiments.config.method_configs import (
    BASELINES,
    CONTROLS,
    RESERVED_KEYS,
    ImportedMethod,
    method_configs,
)
from avalanche_sd.experiments.config.user_methods import method_class
from avalanche_sd.methods import METHODS, Method
from avalanche_sd.methods.registry import name_of
from avalanche_sd.utils.variant import Variant

#: The keys of ``train`` whose values suit only one kind of optimizer.
_OPTIMIZER_KEYS = ("optimizer", "momentum", "weight_decay", "lr", "later_lr", "head_lr", "norm_lr")
#: The settings that mean the same in all baselines that have them.
_REHEARSAL_KEYS = {"mem_size", "patterns_per_experience"}


def entries(benchmark: str, methods: Sequence[str], chooses_optimizer: bool) -> dict[str, Document]:
    """Return each method's config by its folder name. All get the same data and network.

    ``chooses_optimizer`` tells whether the command line sets ``train.optimizer``.
    """
    config = _shared_config(benchmark, methods)
    reference = config.document
    shared: Document = {key: reference[key] for key in ("benchmark", "model") if key in reference}
    by_name: dict[str, Document] = {}
    for method in dict.fromkeys(methods):
        name, source = _entry(method, benchmark, config)
        own = source.document if chooses_optimizer else _with_its_optimizer(method, source)
        # Which layers train is a part of the method, as InfLoRA trains only those that it adapts.
        layers = section_of(own, "model").get("trained_layers")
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
                _note(f"{method} gets the data and network of the others, not its own.")
        if name in by_name:
            raise InputError(f"--methods: two are named {name!r}. Rename one.")
        by_name[name] = own | common

    names = [section_of(each).get("name") for each in (reference, *by_name.values())]
    known = {key for name in names for key in keys_of(name)}
    if key := min(section_of(reference).keys() - known, default=None):
        raise InputError(f"{benchmark}: no method has method.{key}. {suggest(key, sorted(known))}")
    return by_name


def section_of(document: Document, key: str = "method") -> dict[str, Any]:
    """Return a section of a config that has not been validated, or nothing if it is no section."""
    return section if isinstance(section := document.get(key), dict) else {}


def keys_of(name: object) -> set[str]:
    """Return the keys that the section of this method, baseline or strategy may have."""
    if kind := method_class(name):
        return {*kind.model_fields, *RESERVED_KEYS}
    return set(method_configs().get(str(name), ImportedMethod).model_fields)


def _shared_config(benchmark: str, methods: Sequence[str]) -> Source:
    """Return the user's config, or else the preset of Naive that suits the first method."""
    if benchmark in presets.benchmarks():
        kinds = (method_class(Variant.parse(each).name) for each in methods if not _is_yaml(each))
        first = next(filter(None, kinds), Method)
        baseline = "naive-adam" if methods[0] == "naive-adam" else first.baseline_preset
        return documents.trace(_first_preset(benchmark, baseline))
    if presets.is_config_path(Path(benchmark).expanduser()):
        return documents.trace(benchmark)
    choices = suggest(benchmark, presets.benchmarks())
    raise InputError(f"{benchmark!r} is neither a benchmark nor a file. {choices}")


def _entry(method: str, benchmark: str, config: Source) -> tuple[str, Source]:
    """Return the folder name and the config of one entry of ``--methods``."""
    if f"{benchmark}/{method}" in presets.presets():
        return method, documents.trace(f"{benchmark}/{method}")
    if _is_yaml(method):
        # What the user wrote in either file wins over what the method's file inherits.
        file = documents.trace(method)
        document = config.document | file.document
        own = _carried(config, section_of(document).get("name"), config.written)
        written = merge(config.written | {"method": own}, file.written)
        source = Source(merge(document, written), written, file.preset or config.preset)
        return folder_name(Path(method).stem), source

    name, decoupled = Variant.parse(method)
    kind = method_class(name)
    if kind is None and not (is_import_path(method) or method in BASELINES | CONTROLS):
        choices = [*method_configs(), *(str(Variant(name, True)) for name in METHODS)]
        raise InputError(f"--methods: unknown method {method!r}. {suggest(method, choices)}")
    name = name if kind else method
    own = {"name": name} | _carried(config, name, config.document)
    document = config.document | {"method": own}
    if kind is None:
        return folder_name(short_name(name)), config._replace(document=document)
    if is_import_path(name):
        method = folder_name(str(Variant(short_name(name), decoupled)), distinguished_by=name)
        if section_of(config.document).get("name") != name:
            # A user's method trains as the shipped method that it subclasses would, or else as GPM.
            _, parent = _entry(str(Variant(_shipped(kind) or "gpm", decoupled)), benchmark, config)
            own = {"name": name} | _carried(config, name, config.written)
            document = merge(parent.document, {"method": own})
    decoupling = decoupled and (document["method"].get("decoupling") or True)
    document |= {"method": document["method"] | {"decoupling": decoupling}}
    return method, config._replace(document=document)


def _carried(config: Source, name: object, part: Document) -> dict[str, Any]:
    """Return the method's settings in ``part`` of the user's config that ``name`` has too."""
    theirs = section_of(config.document).get("name")
    keys = keys_of(name) - {"name"}
    if name != theirs:
        keys -= {"code", "arguments"}
        # Elsewhere a key may mean something else, as alpha does in SGP, MAS and LwF.
        if not (method_class(name) and method_class(theirs)):
            keys -= keys_of(theirs) - _REHEARSAL_KEYS
    return {key: value for key, value in section_of(part).items() if key in keys}


def _with_its_optimizer(entry: str, source: Source) -> Document:
    """Return the config with the optimizer that its method was made for, unless the user chose.

    If that is another kind than the config has inherited, the inherited learning rates and method
    settings give way to those of the method's own preset. What the user wrote stays.
    """
    document, written, extended = source
    method, train = section_of(document), section_of(document, "train")
    name = _shipped(method_class(method.get("name")))
    if name is None or "optimizer" in section_of(written, "train"):
        return document
    preset = _preset_for(Variant(name, method.get("decoupling") not in (None, False)), extended)
    optimizer = preset["train"].get("optimizer", "sgd")
    if (optimizer == "sgd") == (train.get("optimizer", "sgd") == "sgd"):
        return document

    _note(f"{entry} trains with {optimizer}, as it was made to. Set train.optimizer to choose.")
    train = {key: value for key, value in train.items() if key not in _OPTIMIZER_KEYS}
    train |= {key: value for key, value in preset["train"].items() if key in _OPTIMIZER_KEYS}
    train |= section_of(written, "train")
    if optimizer != "sgd":
        train.pop("momentum", None)
    kept = {key: method[key] for key in method if key in {*RESERVED_KEYS, *section_of(written)}}
    method = merge({"method": preset["method"]}, {"method": kept})["method"]
    return document | {"train": train, "method": method}


def _preset_for(variant: Variant, extended: str) -> Document:
    """Return the preset that suits a shipped method best, for a config that extends this one."""
    # Every method has a preset for digits.
    optimizer = documents.load(f"digits/{variant}")["train"].get("optimizer", "sgd")
    if not extended:
        return {"train": {"optimizer": optimizer}, "method": {}}
    if (preset := documents.load(extended))["method"]["name"] == variant.name:
        return preset
    naive = "naive" if optimizer == "sgd" else "naive-adam"
    return documents.load(_first_preset(extended.partition("/")[0], str(variant), naive))


def _shipped(kind: type[Method] | None) -> str | None:
    """Return the name of the shipped method that a class is or subclasses."""
    bases = kind.__mro__ if kind else ()
    return next((name_of(each) for each in bases if each in METHODS.values()), None)


def _first_preset(benchmark: str, *methods: str) -> str:
    """Return the preset of the first of these methods that has one, or else that of Naive."""
    names = (f"{benchmark}/{method}" for method in (*methods, "naive"))
    return next(name for name in names if name in presets.presets())


def _is_yaml(method: str) -> bool:
    return method.lower().endswith((".yaml", ".yml"))


def _note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)
