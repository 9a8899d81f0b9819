"""The file system as readers see it: without what operating systems and tools leave in folders."""

import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from io import BufferedReader
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias, cast

from isal.igzip import IGzipFile

from nearvote.contract import Array, NotFoundError
from nearvote.datasets.source import reading
from nearvote.images import SUFFIXES, Chunks

Folder: TypeAlias = tuple[str, ...]
"""The names on the way from a tree's root."""

_JUNK = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"})


def is_picture(name: str) -> bool:
    """Whether a file's name is that of a picture."""
    return name.lower().endswith(SUFFIXES)


def file_names(folder: str | Path) -> list[str]:
    """The sorted names of a folder's regular files."""
    return [entry.name for entry in _visible(folder) if entry.is_file()]


class Tree:
    """The files below a folder, each folder's once, however many links lead to it.

    With `depth` it is a look around, which stops that many levels down and passes over what it may not read.
    """

    def __init__(self, root: Path, depth: int | None = None) -> None:
        self.root = root
        self.pictures: dict[Folder, list[str]] = {}
        self.others: dict[Folder, list[str]] = {}
        self.links: dict[str, str] = {}  # where each picture that is a link leads, from the root if it stays below it
        self.passed: list[str] = []  # pipes, devices, and links to folders that are read anyway
        seen: set[tuple[int, int]] = set()
        waiting: deque[tuple[Folder, bool]] = deque([((), False)])
        while waiting:
            folder, linked = waiting.popleft()
            path = "/".join((str(root), *folder))
            if (identity := _identity(path)) in seen or (linked and Path(path).resolve() in self._real.parents):
                self.passed.append(prefix(folder))
            elif depth is None or (len(folder) <= depth and os.access(path, os.R_OK | os.X_OK)):
                seen.add(identity)
                self._scan(path, folder, waiting)
        self.pictures, self.others = dict(sorted(self.pictures.items())), dict(sorted(self.others.items()))

    @cached_property
    def _real(self) -> Path:
        return self.root.resolve()

    def _scan(self, path: str, folder: Folder, waiting: deque[tuple[Folder, bool]]) -> None:
        pictures, others = [], []
        for entry in _visible(path):
            name, linked = entry.name, entry.is_symlink()
            if entry.is_dir():
                # Links wait until last, so that a folder is known by its own name.
                (waiting.append if linked else waiting.appendleft)(((*folder, name), linked))
            elif not entry.is_file() and os.path.exists(entry):  # noqa: PTH110 - a broken link is reported when read
                self.passed.append(prefix(folder) + name)
            elif is_picture(name):
                pictures.append(name)
                if linked:
                    self.links[prefix(folder) + name] = os.path.realpath(entry).removeprefix(f"{self._real}/")
            else:
                others.append(name)
        for found, names in ((self.pictures, pictures), (self.others, others)):
            if names:
                found[folder] = names


def prefix(folder: Folder) -> str:
    """What the paths of a folder's files start with."""
    return "".join(f"{part}/" for part in folder)


def paths(files: Mapping[Folder, list[str]]) -> list[str]:
    """A tree's pictures or other files, as paths from its root."""
    return [start + name for folder, names in files.items() for start in [prefix(folder)] for name in names]


def outermost(left: Iterable[str], read: Iterable[str]) -> list[str]:
    """The paths that are left, each as its outermost folder that holds nothing that was read, if it has one."""

    def starts(path: str) -> list[str]:
        return list(accumulate(f"{part}/" for part in path.split("/")[:-1]))

    used = {start for folder in {path[: path.rfind("/") + 1] for path in read} for start in starts(folder)}
    return list(dict.fromkeys(next((start for start in starts(path) if start not in used), path) for path in left))


def printable(names: list[str]) -> list[str]:
    """Bytes of a file's name that are not UTF-8 become escapes, so that the name can be stored and sent."""
    return [name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace") for name in names]


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _JUNK]
    return sorted(kept, key=attrgetter("name"))


def open_bytes(path: Path) -> BufferedReader:
    """Open a file, through ISA-L if its name says that it is gzipped. That is about twice as fast as zlib."""
    if path.suffix.lower() not in (".gz", ".tgz"):
        return path.open("rb")
    return cast(BufferedReader, IGzipFile(path))  # type: ignore[no-untyped-call]


def pictures_at(folder: Path, names: Sequence[str], rows: Array) -> Chunks:
    """The files at those rows of `names`, which are paths from `folder` or absolute."""
    base = f"{folder}/"  # `Path` and `os.path.join` would each take a tenth of the time that a small picture does
    files = [
        name if name[0] == "/" or name[1:3] == ":/" else base + name for name in map(names.__getitem__, rows.tolist())
    ]
    return lambda: [files]


def find_pictures(sources: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file as it is, and in place of each folder the pictures below it, in order of name."""
    found: list[Path] = []
    for path in map(Path, sources):
        with reading(path):
            if path.is_dir():
                found += [path / name for name in paths(Tree(path).pictures)]
            elif path.exists():
                found.append(path)
            else:
                raise NotFoundError(f"There is no file or folder {path}.")
    return found
