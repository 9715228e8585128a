"""``python -m docs.generate`` writes settings.md and hooks.md from the code's own descriptions."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from sphinx.pycode import ModuleAnalyzer

from avalanche_sd import ClassIncrementalPlugin, SpaceDecoupling
from avalanche_sd.experiments.config import method_configs, schema
from avalanche_sd.experiments.titles import title_of
from avalanche_sd.methods import (
    METHODS,
    Constraint,
    Context,
    Covariance,
    Extension,
    Method,
    Position,
    Step,
    Task,
)
from avalanche_sd.methods.registry import EXTENSIONS
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.lr_schedule import Schedule
from avalanche_sd.utils.settings import Settings

NOTICE = "<!-- `python -m docs.generate` writes this page. Edit the docstrings, not the page. -->"
#: The settings that are described as arguments of another class.
DESCRIBED_BY: dict[tuple[type, str], tuple[type, str]] = {
    (ClassifierSettings, key): (ClassIncrementalPlugin, "classifier" if key == "name" else key)
    for key in ClassifierSettings.model_fields
}


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    parts = {"settings.md": _settings_page(), "hooks.md": _hooks_page()}
    return {name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in parts.items()}


def _settings_page() -> Iterator[str]:
    yield "# Settings"
    yield "Defaults are written as in a config. In Python, `null` is `None` and `true` is `True`."
    yield "## Config keys"
    yield _table(_settings("", schema.Config, without=["benchmark", "model", "train", "method"]))
    yield "A model, benchmark, strategy or plugin whose `name` is an import path has these keys:"
    yield _table(_settings("", method_configs.Imported, without=["name"]))
    for title, base in {"Benchmark": schema.BenchmarkConfig, "Model": schema.ModelConfig}.items():
        yield f"### {title}"
        kinds = [kind for kind in vars(schema).values() if inspect.isclass(kind)]
        yield _table(_settings(f"{title.lower()}.", *(k for k in kinds if issubclass(k, base))))
    yield "### Training"
    yield _table(_settings("train.", schema.TrainConfig))
    yield "### Schedule"
    yield "Without `train.`, these are also the keywords of `TrainingProtocol`."
    yield _table(_settings("train.", Schedule))
    yield "### Classifier"
    yield "These are also the arguments of `ClassIncrementalPlugin`, where `name` is `classifier`."
    yield _table(_settings("classifier.", ClassifierSettings))
    yield "### Method"
    yield _table(_settings("method.", method_configs.MethodConfig, method_configs.ProjectionConfig))

    yield "## Methods"
    yield (
        "These are keywords of a strategy, a plugin or `Projector`. In a config they go under "
        "`method`, as in `method.samples=500`. Every method has the following settings:"
    )
    yield _table(_settings("", Method))
    titles = {kind: title_of(name) for name, kind in METHODS.items()}
    for kind, title in titles.items():
        yield f"### {title}"
        if (parent := kind.__mro__[1]) in titles:
            yield f"It also has the settings of {titles[parent]}."
        yield _table(_settings("", kind))
    yield "## Space Decoupling"
    yield "[Methods](methods.md#space-decoupling) defines the spaces S̄, I, R and their parts."
    yield "These are keywords of `SpaceDecoupling`. In a config they go under `method.decoupling`."
    yield _table(_settings("", SpaceDecoupling))
    yield "## Extensions"
    for name, extension in EXTENSIONS.items():
        yield f"### {extension.__name__}"
        yield f"In a config these go under `method.extensions.{name}`."
        yield _table(_settings("", extension))
    yield "## Baselines"
    yield "In a config these go under `method`."
    yield _table(
        [f"{title_of(name)}: {key}", *rest]
        for name, baseline in method_configs.BASELINES.items()
        for key, *rest in _settings("", baseline, *baseline.__bases__, without=["name"])
    )


def _hooks_page() -> Iterator[str]:
    yield "# Hooks"
    yield "[Your own method](new-method.md) has examples. Import these from `avalanche_sd.methods`."
    yield "## What a method overrides"
    yield _members(Method, [*Method.overridable, "epsilons", "uses_output_gradients"])
    yield "### Covariance"
    yield _summary(Covariance)
    yield _members(
        Covariance,
        [
            "size",
            "dense",
            "trace",
            "spectrum",
            "new_directions",
            "energies",
            "outside",
            "normalised",
            "resized",
        ],
    )
    yield "### Position"
    yield _summary(Position)
    yield _members(Position, Position._fields)
    yield "### Constraint"
    yield _summary(Constraint)
    yield _members(Constraint, ["basis", "strengths", "gain", "outputs", "pair_strengths"])
    yield "## What an extension overrides"
    yield "A task meets the hooks in this order."
    yield _members(
        Extension, [*Extension.overridable, "resumes_within_a_task", "moves_old_outputs"]
    )
    internal = {"state", "runner", "data", "added", "trainer"}
    for kind in (Context, Task, Step):
        yield f"### {kind.__name__}"
        yield _summary(kind) + ("" if kind is Context else " It is also a `Context`.")
        hidden = internal if kind is Context else internal | _names(Context)
        yield _members(kind, sorted(_names(kind) - hidden))


def _names(kind: Any) -> set[str]:
    return {name for name in (*dir(kind), *kind.__dataclass_fields__) if name[0] != "_"}


def _settings(prefix: str, *kinds: Any, without: Sequence[str] = ()) -> Iterator[list[str]]:
    """Return a row for each field that these classes declare themselves."""
    for kind in kinds:
        for name in inspect.get_annotations(kind):
            if name in kind.model_fields and name not in without:
                field, text = kind.model_fields[name], _description(kind, name)
                key = prefix + name
                yield [f"`{key}`", _default(field), _with_choices(text, field)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    plain = {} if isinstance(value, Settings) else to_jsonable_python(value)
    return f"`{plain if isinstance(plain, str) else json.dumps(plain)}`"


def _with_choices(text: str, field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if all(f'`"{each}"`' in text for each in choices):
        return text
    *others, last = (f"`{each}`" for each in choices)
    return f"{text} The choices are {', '.join(others)} and {last}."


def _members(kind: type, names: Iterable[str]) -> str:
    rows = []
    for name in names:
        call = name
        if inspect.isfunction(function := getattr(kind, name, None)):
            _, *given = inspect.signature(function).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in given]
            call += str(inspect.Signature(bare))
        rows.append([f"`{call}`", _description(kind, name)])
    return _table(rows, ["Member", "Description"])


def _description(kind: type, name: str) -> str:
    """Return a member's docstring, its ``#:`` comment, or its entry in the class's docstring."""
    kind, name = DESCRIBED_BY.get((kind, name), (kind, name))
    if inspect.isfunction(member := getattr(kind, name, None)) or isinstance(member, property):
        return _markdown((inspect.getdoc(member) or "").partition("Raises:")[0])
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("avalanche_sd")):
        comments = ModuleAnalyzer.for_module(owner.__module__).find_attr_docs()
        if lines := comments.get((owner.__name__, name)):
            return _markdown(" ".join(lines))
        docstring = inspect.cleandoc(owner.__doc__ or "")
        if entry := re.search(rf"^    {name}: (.*(\n        .*)*)", docstring, re.MULTILINE):
            return _markdown(entry[1])
    raise LookupError(f"{kind.__name__}.{name} has no description. Give it a `#:` comment.")


def _summary(kind: type) -> str:
    return _markdown((inspect.getdoc(kind) or "").partition("\n\n")[0])


def _markdown(text: str) -> str:
    return " ".join(text.replace("``", "`").replace("|", r"\|").split())


def _table(
    rows: Iterable[Sequence[str]], headings: Sequence[str] = ("Setting", "Default", "Meaning")
) -> str:
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([heading, "|---" * len(headings) + "|", *lines])


if __name__ == "__main__":
    for file, content in pages().items():
        Path(__file__).with_name(file).write_text(content, "utf-8")
