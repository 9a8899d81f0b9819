"""Times each reader beside the code that a user would otherwise write.

    python -m benchmarks.loading [WORD...] [--sizes small usual large 224] [--files DIR]

WORDs choose the rows whose names hold them. The inputs are written from MNIST and CIFAR-10 first, which takes some
minutes; `--files` keeps them for the next run. They are read from the page cache. Each peer must return the same
pixels as `load`, in memory and channels last, except that the one for pixel rows stops at the data frame.
"""

import argparse
import gzip
import io
import pickle
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import loading_files as files
from benchmarks.harness import Table, in_turn, seconds
from nearvote.datasets import load

PHOTO_SIDE = 64


class Case(NamedTuple):
    """`write` fills a folder with an input of some size, and `peer` reads it."""

    name: str
    write: Callable[[Path, str], None]
    peer_name: str
    peer: Callable[[Path], object]
    sizes: tuple[str, ...] = ("small", "usual", "large")


def images_of(folder: Path) -> np.ndarray:
    return load(folder).images


def idx_with_numpy(folder: Path) -> np.ndarray:
    def read(path: Path, offset: int) -> np.ndarray:
        if path.suffix == ".gz":
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=offset)
        return np.fromfile(path, np.uint8, offset=offset)

    images, labels = sorted(folder.iterdir())
    return read(images, 16).reshape(len(read(labels, 8)), 28, 28)


def channels_last(batches: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate(batches).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


def cifar_with_pickle(folder: Path) -> np.ndarray:
    return channels_last([pickle.loads(path.read_bytes())[b"data"] for path in sorted(folder.glob("data_batch_*"))])


def cifar_with_numpy(folder: Path) -> np.ndarray:
    return channels_last(
        [np.fromfile(path, np.uint8).reshape(-1, 3073)[:, 1:] for path in sorted(folder.glob("*.bin"))]
    )


def cifar_with_tarfile(folder: Path) -> np.ndarray:
    with tarfile.open(folder / "cifar-10-python.tar.gz") as archive:
        return channels_last([pickle.load(archive.extractfile(one))[b"data"] for one in archive if "data_" in one.name])


def npz_with_numpy(folder: Path) -> np.ndarray:
    with np.load(folder / "set.npz") as archive:
        return dict(archive)["images"]


def npy_with_numpy(folder: Path) -> np.ndarray:
    np.load(folder / "labels.npy")
    return np.load(folder / "images.npy")


def pillow(file: Path | IO[bytes], side: int | None = None, draft: bool = False) -> np.ndarray:
    with Image.open(file) as image:
        if draft:
            image.draft("RGB", (2 * side, 2 * side))
        colour = image.convert("RGB")
        return np.asarray(colour.resize((side, side)) if side else colour)


def folder_with_pillow(folder: Path, **options: object) -> np.ndarray:
    classes = sorted(folder.iterdir())
    return np.stack([pillow(path, **options) for one in classes for path in sorted(one.iterdir())])


def paths_with_pandas(folder: Path) -> np.ndarray:
    return np.stack([pillow(folder / path) for path in pd.read_csv(folder / "set.csv")["path"]])


def pictures_with_pandas(folder: Path) -> np.ndarray:
    return np.stack([pillow(io.BytesIO(cell["bytes"])) for cell in pd.read_parquet(folder / "set.parquet")["image"]])


def embeddings_with_pandas(folder: Path) -> np.ndarray:
    return np.stack(pd.read_parquet(folder / "set.parquet")["embedding"])


def rows_with_pandas(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "set.csv")


EVERY = ("small", "usual", "large", "224")
photos_with_pillow = partial(folder_with_pillow, side=PHOTO_SIDE)
CASES = [
    Case("JPEG folder", partial(files.folder, "jpg"), "Pillow loop", folder_with_pillow, EVERY),
    Case("PNG folder", partial(files.folder, "png"), "Pillow loop", folder_with_pillow, EVERY),
    Case("WebP folder", partial(files.folder, "webp"), "Pillow loop", folder_with_pillow, ("small", "usual", "224")),
    Case("12-megapixel photos", files.photos, "Pillow loop", photos_with_pillow, ("usual",)),
    Case(
        "12-megapixel photos", files.photos, "Pillow loop, draft", partial(photos_with_pillow, draft=True), ("usual",)
    ),
    Case("CSV of pixels", files.pixel_csv, "pandas.read_csv", rows_with_pandas, EVERY),
    Case("CSV of vectors", files.vector_csv, "pandas.read_csv", rows_with_pandas),
    Case("CSV of paths", files.path_csv, "pandas and Pillow", paths_with_pandas, EVERY),
    Case("Parquet pictures", files.picture_parquet, "pandas and Pillow", pictures_with_pandas, EVERY),
    Case("Parquet embeddings", files.embedding_parquet, "pandas and np.stack", embeddings_with_pandas),
    Case("IDX gzipped", partial(files.idx, ".gz"), "gzip and NumPy", idx_with_numpy),
    Case("IDX plain", partial(files.idx, ""), "np.fromfile", idx_with_numpy),
    Case("CIFAR pickles", files.cifar_pickles, "pickle and NumPy", cifar_with_pickle),
    Case("CIFAR binary", files.cifar_binary, "np.fromfile", cifar_with_numpy),
    Case("CIFAR archive", files.cifar_archive, "tarfile and pickle", cifar_with_tarfile),
    Case("npz stored", partial(files.npz, np.savez), "np.load", npz_with_numpy, EVERY),
    Case("npz compressed", partial(files.npz, np.savez_compressed), "np.load", npz_with_numpy, EVERY),
    Case("npy pair", files.npy, "np.load", npy_with_numpy, EVERY),
]


def prepare(case: Case, size: str, root: Path) -> Path:
    """The case's folder, written unless an earlier run left it."""
    folder = root / f"{case.name} {size}"
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp(dir=root))
        case.write(unfinished, size)
        unfinished.rename(folder)
    return folder


def measure(case: Case, folder: Path) -> tuple[int, float, float]:
    """The number of images, and the median seconds of `load` and of the peer, once they have proved to agree."""
    results = []
    slowest = max(seconds(lambda read=read: results.append(read(folder))) for read in (images_of, case.peer))
    ours, theirs = results[0], results.pop()
    if isinstance(theirs, pd.DataFrame):
        np.testing.assert_allclose(ours[::50], theirs.iloc[::50, 1:].to_numpy(), atol=1e-12)
    elif "photos" in case.name:  # each resizes in its own steps
        assert np.abs(ours.astype(int) - theirs).mean() < 1
    else:
        assert np.array_equal(ours, theirs)
    count = len(ours)
    del ours, theirs, results[:]
    rounds = 1 if slowest > 3 else 3 if slowest > 0.05 else 15
    times = in_turn({"ours": partial(images_of, folder), "peer": partial(case.peer, folder)}, rounds)
    return count, times["ours"], times["peer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sizes", nargs="+", choices=EVERY, default=EVERY)
    parser.add_argument("--files", type=Path)
    arguments = parser.parse_args()
    chosen = [case for case in CASES if not arguments.words or any(word in case.name for word in arguments.words)]
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.files or Path(scratch)
        root.mkdir(parents=True, exist_ok=True)
        runs = [(case, size) for case in chosen for size in case.sizes if size in arguments.sizes]
        folders = [prepare(case, size, root) for case, size in runs]
        table = Table("Source", "Input", "Images", "load, ms", "Peer", "Peer, ms", "Ratio")
        for (case, size), folder in zip(runs, folders, strict=True):
            count, ours, peer = measure(case, folder)
            table.add(case.name, size, f"{count:,}", 1000 * ours, case.peer_name, 1000 * peer, peer / ours)


if __name__ == "__main__":
    main()
