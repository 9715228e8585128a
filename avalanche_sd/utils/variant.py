"""The name of a method with or without Space Decoupling. This module does not import torch."""

from typing import NamedTuple, Self

_SUFFIX = "-sd"


class Variant(NamedTuple):
    """A method's name, and whether Space Decoupling is on. As text it is ``gpm`` or ``gpm-sd``."""

    name: str
    decoupled: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the variant that ``text`` names, without checking that the method exists."""
        return cls(text.removesuffix(_SUFFIX), text.endswith(_SUFFIX))

    def __str__(self) -> str:
        return f"{self.name}{_SUFFIX}" if self.decoupled else self.name
