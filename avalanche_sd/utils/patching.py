"""Replaces an object's methods or attributes for the duration of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: object, **values: Any) -> Iterator[None]:
    """Give this one object these attributes in place of its present ones."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
