"""An unpickler for plain data and NumPy arrays, which runs nothing that a file names.

Even NumPy's own constructors would let a pickle build arrays of raw pointers. So each name on the allow-list
resolves to a stand-in that only records its arguments, and arrays come from `np.frombuffer`, which refuses objects.
"""

import io
import mmap
import pickle
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from nearvote.contract import Array

# A run of the opcodes that plain data needs, by the size of their arguments. Those that number a slot of the memo
# are held to a million, since Python makes room for every slot below: five bytes could claim gigabytes.
_OPCODES = re.compile(
    rb"(?:[Kqh\x80].|[()\]}01NRabdelstu\x81\x85-\x89\x94]|M..|[Jj]....|[G\x95].{8}|r..[\0-\x0f]\0|p\d{1,6}\n"
    rb"|(?:c[^\n]*+\n|[FILSVg])[^\n]*+\n|\x93|[UC\x8a\x8c](?:%b))*+"
    % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256)),
    re.DOTALL,
)
_LENGTH_BYTES = {b"B": 4, b"T": 4, b"X": 4, b"\x8d": 8, b"\x8e": 8, b"\x96": 8}  # of the opcodes for long strings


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
    if type(file) is io.BufferedReader:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            _check_sizes(mapped)
    else:
        _check_sizes(data := file.read())
        file = io.BytesIO(data)
    loaded = _Unpickler(file, encoding="bytes").load()
    if not isinstance(loaded, dict):
        raise pickle.UnpicklingError(f"it holds a {type(loaded).__name__}, not a dictionary")
    return {_text(key): value.value if isinstance(value, _Array) else value for key, value in loaded.items()}


def _check_sizes(data: bytes | mmap.mmap) -> None:
    """Refuse a pickle that would take far more memory than it has bytes."""
    at = 0
    while match := _OPCODES.match(data, at):
        opcode, at = data[match.end() : match.end() + 1], match.end() + 1
        if opcode == pickle.STOP:
            return
        if opcode not in _LENGTH_BYTES:
            break
        end = at + _LENGTH_BYTES[opcode]
        at = min(end + int.from_bytes(data[at:end], "little"), len(data))
    raise pickle.UnpicklingError("it is cut short, or is no pickle of plain data and arrays")


def _text(value: str | bytes) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value
