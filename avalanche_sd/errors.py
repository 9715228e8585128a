"""The package's exceptions and warnings, and helpers for their messages.

Every message should name a cause and a remedy.
"""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches


class InputError(ValueError):
    """A setting, file, model or batch cannot be used as given."""


class NumericalError(ArithmeticError):
    """A computation encountered NaN or infinity, or did not converge."""


class ProjectionWarning(UserWarning):
    """Training continues, but probably not as intended."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that ``word`` most likely misspells, if any is near."""

    def likeness(choice: str) -> float:
        # `quick_ratio` ignores order, so swapped letters are penalised less than wrong ones.
        matcher = SequenceMatcher(None, word.lower(), choice)
        return matcher.ratio() + matcher.quick_ratio()

    return max(get_close_matches(word.lower(), list(choices), n=10), key=likeness, default=None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to ``word``, or else lists the choices."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean {match!r}?"
    return f"Choose from: {abridge(choices, 12)}."


def abridge(names: Iterable[str], most: int = 5) -> str:
    """Join the first ``most`` names with commas, and say how many more there are."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
