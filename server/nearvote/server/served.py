"""One served index, and its versions. Nothing else in the server calls an `Index`."""

import asyncio
import logging
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nearvote.contract import (
    Array,
    ConflictError,
    DeadlineError,
    Form,
    IndexInfo,
    InvalidInputError,
    NearvoteError,
    NotFoundError,
    UnsupportedError,
    whole_number,
)
from nearvote.contract.labels import as_names, as_request_id
from nearvote.datasets import Dataset
from nearvote.images import Pictures
from nearvote.index import Index
from nearvote.server.calls import Write, Written
from nearvote.server.logs import log
from nearvote.server.options import ServerOptions
from nearvote.server.room import Share
from nearvote.store import Plan

Planned: TypeAlias = tuple[Plan, str | None]

_SLIGHT_BYTES = 64 << 10
_QUICK_FEATURES = ("pixels", "gradients")
_OF_THE_REQUEST = (InvalidInputError, NotFoundError, ConflictError, UnsupportedError, DeadlineError)
_CATCHING_UP_SECONDS = 0.05  # that reads wait for another's change, on a server that acknowledges none itself
_MOST_PROVEN = 64  # about as many filters as the index keeps its findings for


class Version:
    """One state of an index, which stays as it is."""

    def __init__(self, served: "Served", index: Index, info: IndexInfo | None = None) -> None:
        self.served, self.index, self._info = served, index, info
        self.name, self.count = index.version, len(index)
        self.form: Form = served.form
        self.proven: set[int] = set()

    @property
    def classes(self) -> Array:
        """The distinct labels, sorted."""
        return self.index.classes

    def prove(self, kind: int) -> None:
        """Note that such an answer has been given. The first may take long: it finds a filter's mask, or calibrates."""
        if self.served.is_in_memory and kind not in self.proven:
            if len(self.proven) >= _MOST_PROVEN:
                self.proven.clear()
            self.proven.add(kind)

    def checked_k(self, options: Mapping[str, Any]) -> int:
        """The most neighbours that a request can get. What is wrong with its k is raised in the index's own words."""
        if (k := options.get("k")) is None:
            return self._default_k
        if type(k) is int and 0 < k <= self.count:
            return k
        if self.count and (options.get("classes") is not None or options.get("where")):
            return min(whole_number("k", k), self.count)
        return self.index.resolve(k).k

    def is_slow_to_prepare(self, rows: Array) -> bool:
        """Whether these images have to be resized, or to pass through an encoder."""
        return self.served.features not in _QUICK_FEATURES or rows.shape[1:] != self.form.shape

    def prepare(self, queries: Any) -> Array:
        """The queries' vectors."""
        return self.index.prepare(queries)

    def ask(self, queries: Any, votes: bool, options: Mapping[str, Any], are_vectors: bool, on_one_thread: bool) -> Any:
        """The votes or the neighbours of images, or of their prepared vectors."""
        index = self._serial if on_one_thread else self.index
        if not are_vectors:
            return index.classify(queries, **options) if votes else index.search(queries, **options)
        return (index.classify_vectors if votes else index.search_vectors)(queries, index.resolve(**options))

    async def info(self) -> IndexInfo:
        """Describe it."""
        self._info = self._info or await asyncio.to_thread(self.index.info)
        return self._info

    @cached_property
    def _default_k(self) -> int:
        return self.index.resolve().k

    @cached_property
    def _serial(self) -> Index:
        """For work too small to share between threads."""
        index = self.index.pinned()
        index.threads = 1
        return index


class Served:
    """One index, warm."""

    def __init__(self, name: str, index: Index, folder: Path | None, options: ServerOptions) -> None:
        index.warm()
        self.name, self.index, self.folder, self._is_writable = name, index, folder, options.writable
        self.is_in_memory = index.is_local() and not options.mmap  # so that no search waits for a disk or a network
        self.is_following = True  # until its folder can't be read
        self.users = 0  # jobs, writes, and streams that are pinned to it
        self.share = Share()
        self._catching_up: asyncio.Task[None] | None = None
        self._patience_ends = 0.0
        self.version: Version
        self._take(*self._described())

    async def latest(self) -> Version:
        """The version that holds every write that any process has acknowledged. It never loads on the event loop."""
        for _ in range(2):  # a catching up that began before this call came may have missed the last write
            if not self._catching_up:
                if not self.is_following:
                    break
                if not (self.index.is_behind() or (not self.version.count and self._has_changed())):
                    if self._has_changed():
                        self.version = Version(self, self.index.pinned())
                    break
                self._catching_up = asyncio.create_task(self._catch_up())
                self._patience_ends = time.monotonic() + _CATCHING_UP_SECONDS
            seconds = None if self._is_writable else self._patience_ends - time.monotonic()
            if seconds is None or seconds > 0:
                await asyncio.wait([self._catching_up], timeout=seconds)
        return self.version

    def is_slow_to_plan(self, write: Write) -> bool:
        """Whether a write has images to decode or encode, or many to check."""
        images = write.arguments.get("images")
        is_slight = isinstance(images, np.ndarray) and images.nbytes <= _SLIGHT_BYTES and self.features == "pixels"
        return images is not None and not is_slight

    def plan(self, write: Write) -> Planned:
        """The part of a write that can run beside others, in a thread."""
        arguments = _addition(**write.arguments) if write.method == "add" else write.arguments
        return self.index.plan(write.method, **arguments), as_request_id(write.request_id)

    def commit(self, plans: list[Planned]) -> list[Any]:
        """Make planned writes with one flush, in a thread. Each gives a `Written`, or its own error."""
        answers, after = self.index.commit(plans), self.index.pinned()
        version, count = after.version, len(after)
        return [answer.exception() or Written(version, count, answer.result()) for answer in answers]

    def public(self, error: Exception) -> Exception:
        """An error of the index as a caller may see it. Only one that speaks of the request keeps its text."""
        names_folder = self.folder is not None and str(self.folder) in str(error)
        if not isinstance(error, NearvoteError) or (isinstance(error, _OF_THE_REQUEST) and not names_folder):
            return error
        log(logging.ERROR, "call_failed", f"A call failed: {error}", reason=error.reason)
        return type(error)("The index can't answer at present. The server's log has the cause.")

    def close(self) -> None:
        """Release the index now: a failed call's traceback may refer to this object until the next full collection."""
        self.index.close()
        del self.index, self.version

    def _has_changed(self) -> bool:
        return not self.index.is_pinned_by(self.version.index)

    async def _catch_up(self) -> None:
        def caught_up() -> tuple[Index, IndexInfo | None]:
            self.index.refresh()
            # The first references settle the shape and the features.
            return (self.index.pinned(), None) if self.version.count else self._described()

        self.users += 1
        try:
            self._take(*await asyncio.to_thread(caught_up))
        except Exception:  # the catalog will meet it too, and log it
            self.is_following = False
        finally:
            self.users -= 1
            self._catching_up = None

    def _described(self) -> tuple[Index, IndexInfo]:
        pinned = self.index.pinned()
        return pinned, pinned.info()

    def _take(self, pinned: Index, info: IndexInfo | None) -> None:
        if info:
            self.form, self.features = Form.of(info), info.features
        self.version = Version(self, pinned, info)


def _addition(images: Any, names_from_files: bool = False, **arguments: Any) -> dict[str, Any]:
    if isinstance(images, np.ndarray):
        images = np.require(images, requirements="W")  # kernels are compiled for writable arrays
    elif names_from_files and arguments.get("names") and arguments.get("labels") is not None:
        names = np.array(as_names(arguments.pop("names"), len(images)), object)
        images = Dataset(Pictures.of(images) if isinstance(images, list) else images, np.empty(len(names)), names)
    return {"images": images, **arguments}
