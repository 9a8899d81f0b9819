"""Listing folders, less what operating systems and tools leave in them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nearvote.contract import NotFoundError, StorageError
from nearvote.datasets.source import Listing

_JUNK = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})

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
            if entry.name[0] != "." and entry.name.lower() not in _JUNK:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(files), sorted(folders)


def listing(path: Path) -> Listing:
    """What readers look at. Pictures are left out, since they may be millions."""
    if not path.is_dir():
        return Listing(path, [path], [])
    files, folders = entries(path)
    return Listing(path, [path / name for name in files if not is_picture(name)], [path / name for name in folders])


def walk(folder: str | Path, above: frozenset[tuple[int, int]] = frozenset()) -> Iterator[str]:
    """The files at any depth, as paths from `folder` with forward slashes. Links are followed, but not in circles."""
    status = os.stat(folder)  # noqa: PTH116
    identity = status.st_dev, status.st_ino
    if identity not in above:
        files, folders = entries(folder)
        yield from files
        for name in folders:
            yield from (f"{name}/{file}" for file in walk(f"{folder}/{name}", above | {identity}))


def find_pictures(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file as it is, and in place of each folder the pictures below it, in order of name."""
    found: list[Path] = []
    for path in map(Path, paths):
        try:
            if path.is_dir():
                found += [path / name for name in walk(path) if is_picture(name)]
            elif path.exists():
                found.append(path)
            else:
                raise NotFoundError(f"There is no file or folder {path}.")
        except OSError as error:
            raise StorageError(f"Can't read {error.filename}: {error.strerror}.") from error
    return found
