"""What a transport asks of the service, and what it gets back."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from nearvote.contract import Array

Encoder: TypeAlias = Callable[[Any, list[int]], list[bytes]]
"""Turns `Votes` or `Neighbors` into one piece of a reply for each run of so many queries, in the engine's thread."""


class Read(NamedTuple):
    """A search, or a vote. Only reads with equal encoders share a batch."""

    name: str  # of the index; may be empty where there is only one
    queries: Array | list[bytes]
    votes: bool
    options: Mapping[str, Any]  # the keyword arguments of `Index.classify` or `Index.search`
    encode: Encoder
    top: int = 0  # the labels that `encode` lists for each query, which take room in the reply as neighbours do


class Answer(NamedTuple):
    """A read's reply, in the pieces that its encoder made, in the order of the queries."""

    parts: list[bytes]
    version: str
    classes: Array | None  # of a vote: those of the references that were searched


class Write(NamedTuple):
    """A change, as a method of `Index` and its keyword arguments. Pictures are bytes, and never paths.

    An add may also have `names_from_files`, by which a name that is taken is numbered, and not refused.
    """

    name: str
    method: Literal["add", "remove", "relabel", "rename", "set"]
    arguments: Mapping[str, Any]
    request_id: str | None = None


class Written(NamedTuple):
    """A change that is on disk, and a version that holds it."""

    version: str
    references: int  # how many that version has
    ids: Array  # those added, removed or relabelled
