"""A NumPy archive with `x_train`, `y_train`, `x_test` and `y_test`, or with `images` and `labels`."""

import io
import math
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from isal import isal_zlib

from nearvote.contract import Array, DatasetError
from nearvote.datasets.arrays import mapped
from nearvote.datasets.pairs import Pair, open_pair, pair_up, read_header
from nearvote.datasets.source import Listing, Options, Source, Split, reading

_LONGEST_HEADER = 10_016  # NumPy reads no longer one


def find(listing: Listing) -> Iterator[Source]:
    """An archive of other arrays is passed over in a folder, and an error where it was asked for."""
    for file in listing.files:
        if file.suffix.lower() != ".npz":
            continue
        with reading(file), ZipFile(file) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        sets = pair_up(members)
        if len(sets) == 1:
            yield Source(file, {split: partial(_open, file, members, pair) for split, pair in sets[0].items()})
        elif file == listing.path:
            raise DatasetError(
                f"{file} holds {', '.join(members) or 'nothing'}. Expected one pair for each split: "
                "x_train, y_train, x_test and y_test, or images and labels."
            )


def _open(file: Path, members: dict[str, ZipInfo], pair: Pair, _: Options) -> Split:
    with reading(file):
        return open_pair(pair, lambda name: _read(file, members[name]))


def _read(file: Path, member: ZipInfo) -> Array:
    """`np.load` copies a member twice over and inflates with zlib. This maps it, or inflates it with ISA-L."""
    whole = mapped(file, 0, np.dtype(np.uint8), file.stat().st_size)
    start = member.header_offset + 30 + sum(struct.unpack_from("<HH", whole.data, member.header_offset + 26))
    raw = whole[start : start + member.compress_size]
    if member.compress_type == ZIP_DEFLATED:
        raw = np.frombuffer(isal_zlib.decompress(raw.data, -15, member.file_size), np.uint8)
    elif member.compress_type != ZIP_STORED:
        raise DatasetError(f"{file} is compressed in a way that np.savez_compressed does not use.")
    if isal_zlib.crc32(raw.data) != member.CRC:
        raise DatasetError(f"{file} is damaged: {member.filename} fails its checksum.")
    head = io.BytesIO(raw[:_LONGEST_HEADER].tobytes())
    header = read_header(head, f"{member.filename} in {file}")
    return header.arrange(raw[head.tell() :][: math.prod(header.shape) * header.dtype.itemsize].view(header.dtype))
