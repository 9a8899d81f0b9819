"""CIFAR-10 and CIFAR-100: Python or binary batches, in a folder or in the publishers' archive."""

import io
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.source import Listing, Options, Source, Split

_BATCHES = {"train": re.compile(r"(data_batch_\d|train)(\.bin)?"), "test": re.compile(r"(test_batch|test)(\.bin)?")}
_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32


def find(listing: Listing) -> Iterator[Source]:
    files = {file.name: file for file in listing.files}
    if any(name in files for name in _NAMES):
        yield Source(listing.path, {split: partial(_open, files, split) for split in _BATCHES})


def _open(files: Mapping[str, Path], split: str, _: Options) -> Split:
    batches = [_batch(name, files[name].read_bytes()) for name in files if _BATCHES[split].fullmatch(name)]
    name = next(name for name in _NAMES if name in files)
    raw = files[name].read_bytes()
    if name.endswith(".txt"):
        classes = raw.decode().split()
    else:
        meta = _Unpickler(io.BytesIO(raw), encoding="latin1").load()
        classes = meta.get("fine_label_names") or meta["label_names"]
    labels = np.array(classes)[np.concatenate([labels for _, labels in batches])]
    images = np.concatenate([images for images, _ in batches])
    return Split(labels, lambda rows: np.ascontiguousarray(images[rows].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)))


def _batch(name: str, raw: bytes) -> tuple[Array, Array]:
    if name.endswith(".bin"):
        records = np.frombuffer(raw, np.uint8).reshape(-1, _PIXELS + (1 if "batch" in name else 2))
        return records[:, -_PIXELS:], records[:, -_PIXELS - 1]
    batch = _Unpickler(io.BytesIO(raw), encoding="latin1").load()
    return batch["data"], np.array(batch.get("fine_labels") or batch["labels"])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if (module, name) == ("numpy.core.multiarray", "_reconstruct"):
            return np.empty(0).__reduce__()[0]
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        raise DatasetError(f"The pickle names {module}.{name}, which no CIFAR batch does. It was not run.")
