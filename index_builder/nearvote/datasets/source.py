"""What a reader is given, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from nearvote.contract import Array, DatasetError, LimitError, NearvoteError
from nearvote.images import Chunks

if TYPE_CHECKING:
    from nearvote.datasets.class_names import ClassNames

Selector: TypeAlias = str | int
"""A table's column, by header or by position."""
LabelFrom: TypeAlias = Literal["top", "leaf", "path"]


@dataclass(frozen=True)
class Options:
    """The arguments of `load` that readers act on."""

    shape: tuple[int, ...] | None = None
    label_from: LabelFrom | None = None
    root: Path | None = None
    header: bool | None = None
    selected: Mapping[str, Sequence[Selector]] = field(default_factory=dict)
    """The columns that were asked for, by option: `label_column`, `attribute_columns` and so on."""
    class_names: "ClassNames | None" = None
    remembered: Mapping[str, Any] = field(default_factory=dict)
    """The choices of an index, or of the training split. They hold where they fit and no option says otherwise."""
    classes: frozenset[str] = frozenset()
    columns: tuple[str, ...] = ()
    threads: int = 1


class Split(NamedTuple):
    """An opened split. The labels are read first, so that a limit spares reading the other images."""

    labels: Array
    fetch: Callable[[Array], Array | Chunks]
    """Takes row numbers in rising order, and gives an array, which may be a view of a mapped file, or pictures."""
    names: Array | None = None
    from_text: bool = False
    """The labels are text, and so may stand for integers."""
    columns: tuple[str, ...] = ()
    attributes: Mapping[str, Array] = {}
    groups: Array | None = None
    choices: Mapping[str, Any] = {}
    origin: str = "its array of labels"
    """Where the labels came from, to follow "labelled by"."""
    unused: Sequence[str] = ()
    """The columns and lines that were passed over."""


Opener: TypeAlias = Callable[[Options], Split]


class Source(NamedTuple):
    """A data set that a reader has recognised, with the path that a user would pass for it alone."""

    path: Path
    splits: dict[str, Opener]
    unused: Sequence[str] = ()
    """The other files, which cannot be the data or its labels."""
    left_out: Mapping[str, Sequence[str]] = {}
    """What is or might be a picture and is in no split, by the reason."""


class Listing(NamedTuple):
    """The files of a folder, sorted and without junk or pictures; or one file alone."""

    path: Path
    files: list[Path]


def some(things: Iterable[object], most: int = 5) -> str:
    """The first few for a message, and how many more there are."""
    listed = list(things)
    return ", ".join(map(str, listed[:most])) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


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
