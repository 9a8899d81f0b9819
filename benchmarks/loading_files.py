"""The inputs of `benchmarks.loading`. Each function fills a folder, at one of these sizes.

| Size | Grey, from MNIST | Colour, from CIFAR-10 |
|---|---|---|
| small, usual, large | 600, 6,000 and 60,000 | 500, 5,000 and 50,000 |
| 224 | | 1,000 mosaics of 224x224 in 1,000 classes (20 as pixel rows) |
"""

import gzip
import io
import pickle
import struct
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv, parquet

from benchmarks.harness import data_dir
from nearvote.datasets import Dataset, load

_SHARES = {"small": 100, "usual": 10, "large": 1}


@cache
def grey(size: str) -> Dataset:
    return load(data_dir() / "MNIST", limit=60_000 // _SHARES[size])


@cache
def colour(size: str) -> Dataset:
    if size == "224":
        return Dataset(mosaics(1000, 7, 7), np.arange(1000))
    cifar = load(data_dir() / "cifar-10-batches-py", limit=50_000 // _SHARES[size])
    return Dataset(cifar.images, np.unique(cifar.labels, return_inverse=True)[1])


def mosaics(count: int, rows: int, columns: int) -> np.ndarray:
    tiles = colour("large").images[: count * rows * columns].reshape(count, rows, columns, 32, 32, 3)
    return tiles.swapaxes(2, 3).reshape(count, rows * 32, columns * 32, 3)


def embeddings(size: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((len(colour(size)), 384), np.float32)


def folder(suffix: str, path: Path, size: str) -> None:
    for at, (image, label) in enumerate(zip(colour(size).images, colour(size).labels, strict=True)):
        (path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(path / f"{label}/{at}.{suffix}")


def photos(path: Path, _: str) -> None:
    """Enlarged mosaics with a sensor's noise, which gives them the bytes of a phone's photos."""
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for at, mosaic in enumerate(mosaics(16, 12, 16)):
        pixels = np.asarray(Image.fromarray(mosaic).resize((4000, 3000))) + grain
        (path / str(at % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path / f"{at % 2}/{at}.jpg", quality=92)


def pixel_csv(path: Path, size: str) -> None:
    images, labels = (colour(size).images[:20], range(20)) if size == "224" else (grey(size).images, grey(size).labels)
    rows = images.reshape(len(images), -1)
    cells = [str(value) for value in range(256)]
    with (path / "set.csv").open("w") as file:
        print("label", *(f"pixel{at}" for at in range(rows.shape[1])), sep=",", file=file)
        file.writelines(
            f"{label},{','.join(map(cells.__getitem__, row.tobytes()))}\n"
            for label, row in zip(labels, rows, strict=True)
        )


def vector_csv(path: Path, size: str) -> None:
    columns = {f"v{at}": column for at, column in enumerate(embeddings(size).T)}
    csv.write_csv(pa.table({"label": colour(size).labels, **columns}), path / "set.csv")


def path_csv(path: Path, size: str) -> None:
    (path / "images").mkdir()
    names = [f"images/{at}.jpg" for at in range(len(colour(size)))]
    for name, image in zip(names, colour(size).images, strict=True):
        Image.fromarray(image).save(path / name)
    csv.write_csv(pa.table({"path": names, "label": colour(size).labels}), path / "set.csv")


def picture_parquet(path: Path, size: str) -> None:
    cells = []
    for at, image in enumerate(colour(size).images):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": f"{at}.png"})
    table = pa.table({"image": cells, "label": colour(size).labels})
    parquet.write_table(table, path / "set.parquet", row_group_size=100)  # as Hugging Face writes image sets


def embedding_parquet(path: Path, size: str) -> None:
    table = pa.table({"embedding": list(embeddings(size)), "label": colour(size).labels})
    parquet.write_table(table, path / "set.parquet")


def idx(end: str, path: Path, size: str) -> None:
    for role, array in (("images", grey(size).images), ("labels", grey(size).labels.astype(np.uint8))):
        data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (path / f"train-{role}-idx{array.ndim}-ubyte{end}").write_bytes(gzip.compress(data, 6) if end else data)


def cifar_batches(size: str) -> list[tuple[int, np.ndarray, np.ndarray]]:
    planes = colour(size).images.transpose(0, 3, 1, 2).reshape(-1, 3072)
    return list(zip(range(1, 6), np.split(planes, 5), np.split(colour(size).labels, 5), strict=True))


def cifar_pickles(path: Path, size: str) -> None:
    for number, planes, labels in cifar_batches(size):
        (path / f"data_batch_{number}").write_bytes(pickle.dumps({b"data": planes, b"labels": labels.tolist()}, 4))
    (path / "batches.meta").write_bytes((data_dir() / "cifar-10-batches-py/batches.meta").read_bytes())


def cifar_binary(path: Path, size: str) -> None:
    for number, planes, labels in cifar_batches(size):
        np.column_stack([labels.astype(np.uint8), planes]).tofile(path / f"data_batch_{number}.bin")


def cifar_archive(path: Path, size: str) -> None:
    with tempfile.TemporaryDirectory() as batches, tarfile.open(path / "cifar-10-python.tar.gz", "w:gz") as archive:
        cifar_pickles(Path(batches), size)
        archive.add(batches, "cifar-10-batches-py")


def npz(save: Callable[..., None], path: Path, size: str) -> None:
    save(path / "set.npz", images=colour(size).images, labels=colour(size).labels)


def npy(path: Path, size: str) -> None:
    np.save(path / "images.npy", colour(size).images)
    np.save(path / "labels.npy", colour(size).labels)
