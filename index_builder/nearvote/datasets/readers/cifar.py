"""CIFAR-10 and CIFAR-100: Python or binary batches, in a folder or in the publishers' archive."""

import logging
import re
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets import labels as label_rules
from nearvote.datasets.arrays import copy_rows, mapped, take
from nearvote.datasets.files import open_bytes
from nearvote.datasets.source import Listing, Options, Source, Split, reading
from nearvote.datasets.unpickling import unpickle

_BATCHES = {"train": re.compile(r"(data_batch_\d+|train)(\.bin)?"), "test": re.compile(r"(test_batch|test)(\.bin)?")}
_CLASS_LISTS = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_UNPACKED = {
    "cifar-10-python.tar.gz": "cifar-10-batches-py",
    "cifar-10-binary.tar.gz": "cifar-10-batches-bin",
    "cifar-100-python.tar.gz": "cifar-100-python",
    "cifar-100-binary.tar.gz": "cifar-100-binary",
}
_PIXELS = 3 * 32 * 32

# Yields the name and the opened file of each member whose name passes a test.
_Members: TypeAlias = Callable[[Callable[[str], bool]], Iterator[tuple[str, IO[bytes]]]]

_log = logging.getLogger("nearvote")


def find(listing: Listing) -> Iterator[Source]:
    """An archive beside its unpacked folder, as torchvision leaves them, is not a second data set."""
    names = [file.name for file in listing.files]
    if any(name in _CLASS_LISTS or "_batch" in name for name in names):
        found = [split for split, pattern in _BATCHES.items() if any(map(pattern.fullmatch, names))]
        if found:
            members = partial(_in_folder, listing.files)
            yield Source(listing.path, {split: partial(_open, listing.path, members, split) for split in found})
    for file in listing.files:
        if file.name in _UNPACKED and (file == listing.path or not file.with_name(_UNPACKED[file.name]).is_dir()):
            yield Source(file, {split: partial(_open, file, partial(_in_archive, file), split) for split in _BATCHES})


def _in_folder(files: list[Path], wanted: Callable[[str], bool]) -> Iterator[tuple[str, IO[bytes]]]:
    lists = filter(Path.is_file, map(files[0].with_name, _CLASS_LISTS))  # also where one batch was asked for
    for file in {*files, *lists}:
        if wanted(file.name):
            with file.open("rb") as opened:
                yield file.name, opened


def _in_archive(path: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, IO[bytes]]]:
    with open_bytes(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and wanted(name) and (opened := archive.extractfile(member)):
                yield name, opened
        stream.read()  # to the end, where the checksum is checked


def _open(path: Path, members: _Members, split: str, options: Options) -> Split:
    batches: dict[str, tuple[Array, Array]] = {}
    classes = None
    for name, file in members(lambda name: name in _CLASS_LISTS or bool(_BATCHES[split].fullmatch(name))):
        with reading(path / name if path.is_dir() else path):
            if name in _CLASS_LISTS:
                classes = _classes(name, file)
            else:
                batches[name] = _binary(name, file, path) if name.endswith(".bin") else _pickled(file)
    if not batches:
        raise DatasetError(f"{path} holds no CIFAR {split} batches.")
    if path.is_dir() and len(batches) < 5 and min(batches).startswith("data_batch"):
        _log.warning("%s holds only %d of CIFAR-10's five training batches.", path, len(batches))
    pixels, positions = zip(*(batches[name] for name in sorted(batches)), strict=True)
    labels = np.concatenate(positions)
    return Split(
        label_rules.named(labels, classes, path) if classes is not None else labels, partial(_join, pixels, options)
    )


def _classes(name: str, file: IO[bytes]) -> list[str]:
    if name.endswith(".txt"):
        return [line.strip() for line in file.read().decode("utf-8-sig").splitlines() if line.strip()]
    meta = unpickle(file)
    names = meta.get("fine_label_names", meta.get("label_names", []))
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _binary(name: str, file: IO[bytes], path: Path) -> tuple[Array, Array]:
    """A record is a label and the pixels. In CIFAR-100 the coarse label comes before them."""
    if path.is_dir():
        raw = mapped(path / name, 0, np.dtype(np.uint8), (path / name).stat().st_size)
    else:
        raw = np.frombuffer(file.read(), np.uint8)
    record = _PIXELS + (1 if "batch" in name else 2)
    if len(raw) % record:
        raise ValueError(f"its {len(raw):,} bytes are not a whole number of {record:,}-byte records")
    records = np.asarray(raw).reshape(-1, record)
    return records[:, -_PIXELS:], records[:, -_PIXELS - 1]


def _pickled(file: IO[bytes]) -> tuple[Array, Array]:
    batch = unpickle(file)
    pixels, labels = np.asarray(batch.get("data")), np.asarray(batch.get("fine_labels", batch.get("labels")))
    if pixels.dtype != np.uint8 or pixels.shape != (*labels.shape, _PIXELS) or labels.ndim != 1:
        raise ValueError(f"a CIFAR batch has `data` of {_PIXELS:,} bytes a row, and a label for each row")
    return pixels, labels


def _join(batches: tuple[Array, ...], options: Options, rows: Array) -> Array:
    """The rows of all batches, from colour planes to channels last."""
    images = np.empty((len(rows), 32, 32, 3), np.uint8)
    start = 0
    for batch in batches:
        part = slice(*np.searchsorted(rows, (start, start + len(batch))))
        if part.stop > part.start:
            planes = take(batch, rows[part] - start).reshape(-1, 3, 32, 32)
            copy_rows(np.moveaxis(planes, 1, 3), images[part], options.threads)
        start += len(batch)
    return images
