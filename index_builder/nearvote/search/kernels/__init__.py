"""The compiled inner loops of search.

Kernels take vectors as rows of raw bytes, whatever their type, and every array that they only read as read-only.
So each is compiled once, for all data.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from nearvote.contract import Array

_CACHE_LINE = 64
_BYTE = np.dtype(np.uint8)


def read_only(array: Array) -> Array:
    """A read-only view."""
    view = array.view()
    view.setflags(write=False)
    return view


def raw(vectors: Array) -> Array:
    """C-ordered (n, d) vectors of uint8, float32 or float64, as read-only rows of bytes."""
    view = vectors.view(_BYTE)
    view.setflags(write=False)
    return view


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> Array:
    """`np.empty`, starting on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _CACHE_LINE, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def aligned(array: Array) -> Array:
    """The array, read-only and starting on a cache line. It is copied only if it does not start on one."""
    if array.flags.c_contiguous and array.ctypes.data % _CACHE_LINE == 0:
        return read_only(array)
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return read_only(copy)
