"""An index to work with, whether it is a folder or is served."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nearvote.contract import Classifier, IndexInfo, NotFoundError

_SERVED = re.compile(r"(?P<address>(\[[^\]]+\]|[^\s/:]+):\d+)(/(?P<name>.*))?")


@dataclass(frozen=True, eq=False)
class Target:
    """An `Index` or a `Client`, with the name that results give it."""

    name: str
    classifier: Classifier
    folder: Path | None = None  # where it is stored, if that is known
    recalls: Sequence[float] | None = None  # the settings to try, in place of the evaluation's
    exact: "Target | None" = None  # a faster index of the same references and options, to take exact answers from
    command: str | None = None  # builds it, if it was made only to be compared


@contextmanager
def open_target(text: str, *, threads: int | None = None, mmap: bool = False, **connection: Any) -> Iterator[Target]:
    """Open an index folder, or else `host:port/name`. `connection` is for `Client`."""
    if Path(text).exists():
        from nearvote.index import Index

        yield Target(text, Index.open(text, threads=threads, mmap=mmap).pinned(), Path(text))
    elif served := _SERVED.fullmatch(text):
        from nearvote.client import Client

        with closing(Client(served["address"], served["name"] or None, **connection)) as client:
            yield Target(text, client)
    else:
        raise NotFoundError(
            f"There is no folder {text}. Give an index that `nearvote build` made, or a server's HOST:PORT/NAME."
        )


def describe(target: Target) -> dict[str, IndexInfo]:
    """The target's description by name or, for a server's bare address, that of every index that it serves."""
    served = None if target.folder else _SERVED.fullmatch(target.name)
    if served and not served["name"]:
        from nearvote.client import Client

        if isinstance(target.classifier, Client):
            return {f"{served['address']}/{name}": info for name, info in target.classifier.indexes().items()}
    return {target.name: target.classifier.info()}
