"""MNIST's IDX format: a file of images and one of labels for each split, plain or gzipped."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.arrays import mapped, take
from nearvote.datasets.files import open_bytes
from nearvote.datasets.naming import foremost, name_and_split
from nearvote.datasets.source import Listing, Options, Source, Split, reading

_NAME = re.compile(r"(.*)images[-.]idx\d-ubyte(\.gz)?")
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find(listing: Listing) -> Iterator[Source]:
    """Files that share a prefix are one data set. A plain file is taken before its gzipped twin."""
    sets: defaultdict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
    for file in sorted(listing.files, key=lambda file: file.suffix == ".gz"):
        if match := _NAME.fullmatch(file.name):
            prefix, split = name_and_split(match[1])
            sets[prefix].setdefault(split or "train", file)
    for files in sets.values():
        yield Source(foremost(files), {split: partial(_open, file) for split, file in files.items()})


def _open(images: Path, _: Options) -> Split:
    prefix = images.name.rpartition("images")[0]
    names = [f"{prefix}labels{mark}idx1-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    labels_file = next(filter(Path.is_file, map(images.with_name, names)), None)
    if not labels_file:
        raise DatasetError(f"{images} has no labels: {names[0]} is missing beside it.")
    labels = _read(labels_file)
    return Split(labels, lambda rows: take(_read(images, len(labels), int(rows[-1]) + 1), rows))


def _read(path: Path, expected: int | None = None, stop: int | None = None) -> Array:
    """The first `stop` rows of a file that should hold `expected`."""
    with reading(path), open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
            raise DatasetError(f"{path} is not an IDX file. If it is gzipped, its name must end in .gz.")
        count, *shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        if expected not in (None, count):
            raise DatasetError(f"{path} holds {count:,} images, but there are {expected:,} labels.")
        dtype, rows, width = np.dtype(_TYPES[magic[2]]), stop or count, math.prod(shape)
        if path.suffix != ".gz":
            return mapped(path, file.tell(), dtype, count * width).reshape(count, *shape)[:rows]
        values = np.empty(rows * width, dtype)
        if file.readinto(values.view(np.uint8).data) < values.nbytes:
            raise DatasetError(f"{path} is cut short: its header promises {count:,} rows.")
        file.read(1)  # at the end of the file, this checks the checksum
        return values.reshape(rows, *shape)
