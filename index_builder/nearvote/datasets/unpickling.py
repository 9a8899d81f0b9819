"""An unpickler for plain data and NumPy arrays, which runs nothing that a file names.

Even NumPy's own constructors would let a pickle build arrays of raw pointers. So each name on the allow-list
resolves to a stand-in that only records its arguments, and arrays come from `np.frombuffer`, which refuses objects.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from nearvote.contract import Array


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.value = np.dtype(_text(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(_text(state[1]))


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: Array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, raw = state[-4:]
        self.value = _from_buffer(raw, dtype, shape, "F" if fortran else "C")


def _from_buffer(raw: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> Array:
    return np.frombuffer(raw, dtype.value).reshape(shape, order=order)


_ALLOWED: dict[str, Callable[..., object]] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, raw: _from_buffer(raw, dtype, ()).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # how Python 3 writes bytes in protocol 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if stand_in := _ALLOWED.get(f"{module}.{name}".replace("numpy._core.", "numpy.core.")):
            return lambda *arguments: stand_in(*arguments)  # a fresh function, so that a pickle can alter nothing
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an array, so it was not run")


def unpickle(file: IO[bytes]) -> dict[str, Any]:
    """A pickled dictionary, with its keys as text. Python 2's strings stay bytes in the values."""
    loaded = _Unpickler(file, encoding="bytes").load()
    if not isinstance(loaded, dict):
        raise pickle.UnpicklingError(f"it holds a {type(loaded).__name__}, not a dictionary")
    return {_text(key): value.value if isinstance(value, _Array) else value for key, value in loaded.items()}


def _text(value: str | bytes) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value
