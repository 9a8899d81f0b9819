"""A zip or tar of any source. It is unpacked into a temporary folder, which lasts as long as anything can read it."""

import os
import shutil
import stat
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from nearvote.contract import Array, DatasetError, LimitError, NearvoteError, Picture
from nearvote.datasets.source import Opener, Options, Source, Split, reading
from nearvote.datasets.text import most_unpacked
from nearvote.images import Chunks
from nearvote.runtime import step

MOST_FILES = 2_000_000
_DEEPEST = 32
_FILES_A_CHUNK = 64
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(name: str) -> bool:
    """Whether a file's name is that of an archive."""
    return name.lower().endswith(_SUFFIXES)


def around(path: Path) -> Path | None:
    """The archive that a path names, or leads into as `pets.zip/train.csv` does."""
    return next((one for one in (path, *path.parents) if is_archive(one.name) and one.is_file()), None)


def read(archive: Path, path: Path, discover: Callable[[Path], Source]) -> Source:
    """What `discover` finds at `path`, which is the archive or lies in it."""
    unpacked = _Unpacked(archive)
    try:
        with unpacked.renaming(), reading(archive), step(f"Unpacking {archive}"):
            skipped = unpacked.fill()
            found = discover(unpacked.folder / path.relative_to(archive))
    except BaseException:
        unpacked.remove()
        raise
    return found._replace(
        path=archive / found.path.relative_to(unpacked.folder),
        splits={split: partial(unpacked.open, opener) for split, opener in found.splits.items()},
        left_out={**found.left_out, "a link or a device in an archive": skipped},
    )


class _Unpacked:
    def __init__(self, archive: Path) -> None:
        top = Path(tempfile.mkdtemp(prefix="nearvote-"))
        self.archive, self.folder = archive, top / archive.name
        self.remove = weakref.finalize(self, _remove, top, os.getpid())

    @contextmanager
    def renaming(self) -> Iterator[None]:
        """Make errors speak of the archive."""
        try:
            yield
        except NearvoteError as error:
            raise type(error)(str(error).replace(str(self.folder), str(self.archive))) from error

    def fill(self) -> list[str]:
        """Write the regular files, and only below the folder. Returns the names of the other members."""
        self.folder.mkdir()
        left, free, skipped = most_unpacked(self.archive), shutil.disk_usage(self.folder).free, []
        for count, (name, size, file) in enumerate(_members(self.archive)):
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if ".." in parts or len(parts) > _DEEPEST or ":" in "".join(parts[:1])[1:2]:
                raise DatasetError(f"{self.archive} holds {name!r:.200}, which leads out of it or too deep into it.")
            left, free = left - size - 512, free - size
            if left < 0 or count >= MOST_FILES:
                raise LimitError(
                    f"{self.archive} is past the limit of {MOST_FILES:,} files or 100 times its size. "
                    "If it is data, unpack it yourself."
                )
            if free < 0:
                raise LimitError(f"{tempfile.gettempdir()} has no room to unpack {self.archive}. Set TMPDIR.")
            if file is None:
                skipped += [] if name.endswith("/") else [name]
                continue
            target = self.folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with file, target.open("xb") as written:  # of two members with one name, neither may win unnoticed
                shutil.copyfileobj(file, written)
        return skipped

    def open(self, opener: Opener, options: Options) -> Split:
        with self.renaming():
            split = opener(options)
        return split._replace(fetch=partial(self._fetch, split.fetch))

    def _fetch(self, fetch: Callable[[Array], Array | Chunks], rows: Array) -> Array | Chunks:
        with self.renaming():
            found = fetch(rows)
        return found if isinstance(found, np.ndarray) else partial(self._contents, found)

    def _contents(self, chunks: Chunks) -> Iterator[list[Picture]]:
        """Bytes, since a path could outlive the folder."""
        for chunk in map(iter, chunks()):
            while part := list(islice(chunk, _FILES_A_CHUNK)):
                yield [
                    Path(one).read_bytes() if isinstance(one, str | Path) and Path(one).is_file() else one
                    for one in part
                ]


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each member's name and size, and its contents if it is a regular file. Neither format reads past the size."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                # macOS and Linux write UTF-8 without saying so, which Python takes for the PC's first code page.
                name = info.filename if info.flag_bits & 0x800 else os.fsdecode(info.filename.encode("cp437"))
                regular = not info.is_dir() and stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG)
                yield name, info.file_size, zipped.open(info) if regular else None
    else:
        with tarfile.open(archive) as tarred:
            for member in tarred:
                name = member.name + "/" * member.isdir()
                yield name, member.size, tarred.extractfile(member) if member.isfile() else None


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        shutil.rmtree(folder, ignore_errors=True)
