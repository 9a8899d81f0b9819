"""Moving readers' arrays into memory: one pass, on all cores, that also settles the layout and the byte order."""

from pathlib import Path

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.runtime import run_parts

_PART_BYTES = 1 << 21


def mapped(path: Path, offset: int, dtype: np.dtype[np.generic], count: int) -> Array:
    """A read-only view of the `count` values that a file holds from `offset` on."""
    whole = np.memmap(str(path), np.uint8, "r")
    size = count * dtype.itemsize
    if offset + size > len(whole):
        raise DatasetError(f"{path} is cut short: it has {len(whole):,} of {offset + size:,} bytes.")
    return whole[offset : offset + size].view(dtype)


def take(array: Array, rows: Array) -> Array:
    """The rows of an array, without a copy if they are its first."""
    return array[: len(rows)] if rows[-1] == len(rows) - 1 else array[rows]


def in_memory(array: Array, threads: int) -> Array:
    """An ordinary array: writable, contiguous and in this machine's byte order."""
    if array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative:
        return np.asarray(array)
    result = np.empty(array.shape, array.dtype.newbyteorder("="))
    copy_rows(np.asarray(array), result, threads)
    return result


def copy_rows(source: Array, target: Array, threads: int) -> None:
    """`target[:] = source`, in parallel."""
    # NumPy's inner loop follows the target's last axis. Where that axis gathers from colour planes,
    # a plane at a time is several times faster.
    planar = source.ndim == 4 and source.strides[3] > source.strides[2]

    def work(part: slice) -> None:
        if planar:
            for channel in range(source.shape[3]):
                target[part, ..., channel] = source[part, ..., channel]
        else:
            target[part] = source[part]

    run_parts(work, len(source), _PART_BYTES // max(1, source[:1].nbytes) + 1, threads)


def as_bytes_if_pixels(values: Array) -> Array:
    """Whole numbers from 0 to 255 are the same images as in any other format, whatever type a table gave them."""
    if values.dtype != np.uint8 and values.size and _are_bytes(values[:1]) and _are_bytes(values):
        return values.astype(np.uint8)
    return values


def _are_bytes(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255 and (values == values.astype(np.uint8)).all())
