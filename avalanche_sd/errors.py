"""The package's exceptions and warnings, and helpers for their messages.

Every message should name a cause and a remedy that its reader can apply. A program passes keywords
where the command line sets the keys of a config, so a message that both can get names a setting
through ``setting``, and any other remedy that differs between them through ``remedy``.
"""

import json
from collections.abc import Iterable
from contextvars import ContextVar
from difflib import SequenceMatcher, get_close_matches

#: Whether messages are for a user of the command line. It is set while a command runs.
IN_COMMAND = ContextVar("in_command", default=False)


class InputError(ValueError):
    """A setting, file, model or batch cannot be used as given."""


class NumericalError(ArithmeticError):
    """A computation encountered NaN or infinity, or did not converge."""


class ProjectionWarning(UserWarning):
    """Training continues, but probably not as intended."""


def remedy(*, python: str, command: str) -> str:
    """Return the advice that suits the reader, who either writes Python or runs a command."""
    return command if IN_COMMAND.get() else python


def setting(key: str, value: object = ...) -> str:
    """Return a config key, with its value if one is given, as the reader would write it.

    ``setting("method.samples", None)`` is ``samples=None`` in Python, and ``method.samples=null``
    on the command line.
    """
    name = remedy(python=key.rpartition(".")[2], command=key)
    if value is ...:
        return name
    return f"{name}={remedy(python=repr(value), command=json.dumps(value))}"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that ``word`` most likely misspells, if any is near."""

    def likeness(choice: str) -> float:
        # `quick_ratio` ignores order, so swapped letters are penalised less than wrong ones.
        matcher = SequenceMatcher(None, word.lower(), choice)
        return matcher.ratio() + matcher.quick_ratio()

    return max(get_close_matches(word.lower(), list(choices), n=10), key=likeness, default=None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to ``word``, or else lists the choices."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean {match!r}?"
    return f"Choose from: {abridge(choices, 12)}."


def abridge(names: Iterable[str], most: int = 5) -> str:
    """Join the first ``most`` names with commas, and say how many more there are."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
