"""What a reader is given, and what it hands back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nearvote.contract import Array, DatasetError, LimitError, NearvoteError
from nearvote.images import Chunks


@dataclass(frozen=True)
class Options:
    """The arguments of `load` that readers act on."""

    shape: tuple[int, ...] | None
    label_column: str | int | None
    name_column: str | int | None
    vector_column: str | int | None
    columns: tuple[str, ...]
    threads: int


class Split(NamedTuple):
    """An opened split. The labels are read first, so that a limit spares reading the other images."""

    labels: Array
    fetch: Callable[[Array], Array | Chunks]
    """Takes row numbers in rising order, and gives an array, which may be a view of a mapped file, or pictures."""
    names: Array | None = None
    from_text: bool = False
    """The labels are text, and so may stand for integers."""
    columns: tuple[str, ...] = ()


Opener: TypeAlias = Callable[[Options], Split]


class Source(NamedTuple):
    """A data set that a reader has recognised, with the path that a user would pass for it alone."""

    path: Path
    splits: dict[str, Opener]


class Listing(NamedTuple):
    """The entries of a folder, sorted and without junk or pictures; or one file alone."""

    path: Path
    files: list[Path]
    folders: list[Path]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a file system, a decompressor or a parser raises into an error that names the file."""
    try:
        yield
    except NearvoteError:
        raise
    except MemoryError as error:
        raise LimitError(f"{path} does not fit in memory. Pass a limit, or use .npy files with mmap.") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise DatasetError(f"Can't read {getattr(error, 'filename', None) or path}: {cause}.") from error
