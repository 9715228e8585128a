"""Reads pickles of arrays and plain data without running code from them."""

import io
import pickle
from typing import Any

import numpy as np

from avalanche_sd.errors import InputError

# The only globals that a pickle may refer to. NumPy's reconstruction functions are obtained from
# ``__reduce__``, because they are in private modules whose names differ between NumPy versions.
_ALLOWED = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": np.zeros(1).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.int64().__reduce__()[0],
    "numpy.core.numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # protocol 2 stores bytes this way
}


class _Forbidden(pickle.UnpicklingError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if path not in _ALLOWED:
            raise _Forbidden(path)
        return _ALLOWED[path]


def load_dict(content: bytes, name: str) -> dict[str, Any]:
    """Unpickle a dict that Python 2 or 3 wrote, and convert its ``bytes`` keys to strings."""
    try:
        loaded = _Unpickler(io.BytesIO(content), encoding="latin1").load()
        return {
            key.decode("latin1") if isinstance(key, bytes) else key: value
            for key, value in loaded.items()
        }
    except _Forbidden as error:
        raise InputError(
            f"{name} was not loaded: it refers to {str(error)!r}, which could run code. "
            "Use a copy that holds only arrays and plain data."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{name} is truncated or damaged ({error}). Get a fresh copy.") from error
