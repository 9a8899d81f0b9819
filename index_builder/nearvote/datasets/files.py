"""The file system as readers see it: without what operating systems and tools leave in folders."""

import os
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import cast

from isal.igzip import IGzipFile

from nearvote.contract import Array, NotFoundError
from nearvote.datasets.source import Listing, reading
from nearvote.images import Chunks

_JUNK = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"})

_PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    # These can't be decoded. They count as pictures so that they are refused by name, not left out unnoticed.
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm"),
)


def is_picture(name: str) -> bool:
    """Whether a file's name is that of a picture."""
    return name.lower().endswith(_PICTURE_SUFFIXES)


def entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's files and of its folders."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as found:
        for entry in found:
            if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _JUNK:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(files), sorted(folders)


def listing(path: Path) -> Listing:
    """What readers look at. Pictures are left out, since they may be millions."""
    if not path.is_dir():
        return Listing(path, [path], [])
    files, folders = entries(path)
    return Listing(path, [path / name for name in files if not is_picture(name)], [path / name for name in folders])


def holds_pictures(folder: Path) -> bool:
    """Whether a picture lies in the folder itself."""
    with os.scandir(folder) as found:
        return any(is_picture(entry.name) and entry.name[0] != "." for entry in found)


def walk(folder: str | Path, above: frozenset[tuple[int, int]] = frozenset()) -> Iterator[str]:
    """The files at any depth, as paths from `folder` with forward slashes. Links are followed, but not in circles."""
    status = os.stat(folder)  # noqa: PTH116
    identity = status.st_dev, status.st_ino
    if identity not in above:
        files, folders = entries(folder)
        yield from files
        for name in folders:
            yield from (f"{name}/{file}" for file in walk(f"{folder}/{name}", above | {identity}))


def open_bytes(path: Path) -> BufferedReader:
    """Open a file, through ISA-L if its name says that it is gzipped. That is about twice as fast as zlib."""
    if path.suffix.lower() not in (".gz", ".tgz"):
        return path.open("rb")
    return cast(BufferedReader, IGzipFile(path))  # type: ignore[no-untyped-call]


def pictures_at(folder: Path, names: Sequence[str], rows: Array) -> Chunks:
    """The files at those rows of `names`, which are paths from `folder` or absolute."""
    base = str(folder)
    paths = [os.path.join(base, names[row]) for row in rows.tolist()]  # noqa: PTH118 - `Path` costs ten times more
    return lambda: [paths]


def find_pictures(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file as it is, and in place of each folder the pictures below it, in order of name."""
    found: list[Path] = []
    for path in map(Path, paths):
        with reading(path):
            if path.is_dir():
                found += [path / name for name in walk(path) if is_picture(name)]
            elif path.exists():
                found.append(path)
            else:
                raise NotFoundError(f"There is no file or folder {path}.")
    return found
