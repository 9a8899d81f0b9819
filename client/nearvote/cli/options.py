"""The arguments and options that commands share. They carry the Python arguments' names, and None is "not given"."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, BadParameter, Option

from nearvote.cli.groups import Group

if TYPE_CHECKING:
    from nearvote.client import Tls
    from nearvote.contract import IndexInfo
    from nearvote.evaluation import Target

# The contract has these too, but importing it loads numpy. A test holds the two together.
Metric = Literal["l2", "l1", "cosine"]
Kind = Literal["auto", "flat", "ivf", "sieve"]
Normalize = Literal["center", "minmax", "standardize", "none"]
Weights = Literal["uniform", "distance", "softmax"]
Effort = Literal["fast", "balanced", "best", "plain"]
Ties = Literal["nearest", "lowest"]


def listed(convert: Callable[[str], object], metavar: str, help: str, *flags: str) -> Any:
    """An option that takes values with commas between them."""

    def parse(text: str) -> list[object]:
        try:
            return list(dict.fromkeys(convert(word.strip()) for word in text.split(",")))
        except ValueError:
            raise BadParameter(f"give values with commas between them, such as {metavar}, not {text!r}.") from None

    return Option(*flags, parser=parse, metavar=metavar, help=help)


def listed_choices(choices: object, help: str) -> Any:
    """A `listed` option, whose values are among those of a Literal."""
    words = get_args(choices)
    return listed(lambda word: words[words.index(word)], ",".join(words), help)


def _sides(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(side) for side in text.lower().replace(",", "x").split("x"))
    except ValueError:
        raise BadParameter(f"give whole numbers with x between them, such as 28x28, not {text!r}.") from None


def _size(text: str) -> int | tuple[int, ...]:
    sides = _sides(text)
    return sides[0] if len(sides) == 1 else sides


def _report_path(path: Path | None) -> Path | None:
    """Checked before the work, so that none is lost. The suffix keeps a slip of the hand from replacing data."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise BadParameter(f"the report is a web page, so its name must end in .html, and {path.name} does not.")
    if path and not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}.")
    return path


DATA_HELP = "Class folders, a table, npy, npz, IDX or CIFAR files, an archive of these, or a known set's name."
TARGET_HELP = "An index folder, or a served index as HOST:PORT/NAME."

Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
Folder = Annotated[Path, Argument(metavar="DIR", help="The index's folder.")]
TargetText = Annotated[str, Argument(metavar="TARGET", help=TARGET_HELP)]

Threads = Annotated[int | None, Option(metavar="N", help="Threads to use.  [default: all usable CPUs]")]
Mmap = Annotated[bool, Option("--mmap", help="Map the index's files instead of reading them into memory.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="The Ray cluster for the shards; `local` starts one here.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take only this many images.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", dir_okay=False, callback=_report_path, help="Write a page with pictures.")
]
Force = Annotated[bool, Option("--force", help="Replace an index that is already there.")]
SkipBad = Annotated[bool | None, Option("--skip-bad", help="Leave out unreadable pictures, and go on.")]
TiesRule = Annotated[Ties | None, Option(help="Which class wins a tied vote.  [default: the index's, or nearest]")]
Balance = Annotated[bool | None, Option("--balance/--no-balance", help="Divide each class's votes by its size.")]
Learn = Annotated[
    bool | None,
    Option(
        "--learn/--no-learn",
        help="Learn the metric from the labels.  [default: for encoders and gradients, where validation shows a gain]",
    ),
]
Recall = Annotated[
    float | None, Option(metavar="SHARE", help="The share of true neighbours wanted. 1 is exact, and less is faster.")
]
Reject = Annotated[
    float | None,
    Option(metavar="SHARE", help="Set --max-distance to mark this share of ordinary images as unknown. 0 is off."),
]


@dataclass
class Reading(Group):
    """How to read a data source."""

    shape: Annotated[Any, Option(parser=_sides, metavar="HxW[xC]", help="Rows of numbers are images this shape.")] = (
        None
    )
    label_from: Annotated[
        Literal["top", "leaf", "path"] | None, Option(help="Which of a picture's nested folders names its class.")
    ] = None
    class_names: Annotated[Path | None, Option(metavar="FILE", help="A file that gives each label its name.")] = None
    label_column: Annotated[str | None, Option(metavar="COLUMN", help="The table's column of labels.")] = None
    name_column: Annotated[str | None, Option(metavar="COLUMN", help="The table's column of names.")] = None
    image_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The table's column of pictures, or of their paths or ids.")
    ] = None
    vector_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The table's column of embeddings, or its coordinates: a,b or f*.")
    ] = None
    attribute_columns: Annotated[str | None, Option(metavar="A,B", help="Columns to keep as attributes.")] = None
    group_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column whose equal values stay in one fold.")
    ] = None
    root: Annotated[Path | None, Option(metavar="DIR", help="The folder that the table's paths start from.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the table's first row is a header.")
    ] = None
    skip_bad: SkipBad = None


@dataclass
class Preparing(Group):
    """What happens to an image before its features are taken."""

    size: Annotated[Any, Option(parser=_size, metavar="N|HxW", help="Resize images.  [default: from the data]")] = None
    grayscale: Annotated[bool | None, Option("--grayscale", help="Make images grey.")] = None
    deskew: Annotated[bool | None, Option("--deskew", help="Straighten handwriting, for gradients.")] = None
    effort: Annotated[Effort | None, Option(help="An encoder's accuracy against time.  [default: balanced]")] = None

    def decoding(self) -> dict[str, Any]:
        """The options that apply as the data is read."""
        return {name: value for name, value in self.given().items() if name not in ("deskew", "effort")}


@dataclass
class Voting(Group):
    """How neighbours vote."""

    k: Annotated[int | None, Option("--k", "-k", metavar="N", help="Neighbours.  [default: the index's, or 5]")] = None
    weights: Annotated[Weights | None, Option(help="What a neighbour's vote weighs. softmax is for cosine.")] = None
    ties: TiesRule = None
    balance: Balance = None
    max_distance: Annotated[
        float | None, Option(metavar="DISTANCE", help="Mark an image as unknown if nothing is this near. inf is off.")
    ] = None


@dataclass
class Filtering(Group):
    """Which references count."""

    classes: Annotated[
        list[str] | None, Option("--classes", metavar="A,B", help="Only the references of these classes.")
    ] = None
    where: Annotated[
        list[str] | None,
        Option("--where", metavar="NAME=A,B", help="Only those with one of these values. Repeat it for more names."),
    ] = None

    def resolved(self, info: "Callable[[], IndexInfo]") -> dict[str, Any]:
        """The arguments `classes` and `where`, as far as they were given, for the index that `info` describes."""
        chosen: dict[str, Any] = {}
        if self.classes:
            labels = {str(label): label for label in info().classes}
            # A label may hold a comma itself.
            words = [word for text in self.classes for word in ([text] if text in labels else _words(text))]
            if unknown := [word for word in words if word not in labels]:
                raise BadParameter(f"the index has no class {unknown[0]!r}.", param_hint="--classes")
            chosen["classes"] = [labels[word] for word in words]
        for condition in self.where or ():
            name, is_given, text = condition.partition("=")
            if not is_given:
                raise BadParameter(
                    f"give a name and its values, such as store=oslo, not {condition!r}.", param_hint="--where"
                )
            chosen.setdefault("where", {}).setdefault(name.strip(), []).extend(dict.fromkeys([text, *_words(text)]))
        return chosen


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


@dataclass
class Access(Group):
    """How to open a folder or reach a server."""

    threads: Threads = None
    mmap: Mmap = False
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="The server's bearer token.  [default: $NEARVOTE_TOKEN]")
    ] = None
    tls: Annotated[bool, Option("--tls", help="Use TLS. Any --tls-* option implies it.")] = False
    tls_ca: Annotated[Path | None, Option(metavar="FILE", help="Trust this authority, in PEM.")] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The client's certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's private key.")] = None
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="The deadline of each call to a server.")] = None

    def open(self, text: str) -> "AbstractContextManager[Target]":
        """Open a TARGET."""
        from nearvote.evaluation import open_target

        token = read_token(self.token_file, os.environ.get("NEARVOTE_TOKEN") or None)
        return open_target(
            text, threads=self.threads, mmap=self.mmap, token=token, tls=self._tls(), timeout=self.timeout
        )

    def _tls(self) -> "Tls | bool":
        if not any(files := (self.tls_ca, self.tls_cert, self.tls_key)):
            return self.tls
        from nearvote.client import Tls  # loads gRPC, which a folder does not need

        return Tls(*files)


def read_token(file: Path | None, otherwise: str | None) -> str | None:
    """The token in a file as an editor saves it or, without a file, the one given."""
    return file.read_text("utf-8-sig", "replace") if file else otherwise
