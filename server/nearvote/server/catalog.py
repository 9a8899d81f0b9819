"""The served indexes by name, each following its folder."""

import asyncio
import copy
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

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
    wire,
)
from nearvote.index import Index, stored_version
from nearvote.server.calls import Write, Written
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.server.room import Share
from nearvote.server.sources import Sources
from nearvote.v1 import classifier_pb2 as pb

_RETRY_SECONDS = 60  # for a replacement that failed and has not changed since: the cause may have been memory or Ray
_QUICK_FEATURES = ("pixels", "gradients")
_OF_THE_REQUEST = (InvalidInputError, NotFoundError, ConflictError, UnsupportedError, DeadlineError)


class ListedClasses(NamedTuple):
    """All of an index's classes as the end of a reply, and a name for that list."""

    tag: str
    message: bytes


class Version:
    """One state of an index, which stays as it is."""

    def __init__(self, served: "Served", index: Index) -> None:
        self.served, self._index, self._serial = served, index, copy.copy(index)
        self._serial.threads = 1
        self._info = info = index.info()
        self.name, self.classes, self.form = info.version, index.classes, Form.of(info)
        listed = wire.encode_classes(self.classes)
        tag = xxhash.xxh3_128_hexdigest(listed)
        self.listed_classes = ListedClasses(tag, listed + pb.ClassifyResponse(classes_tag=tag).SerializeToString())

    def checked_k(self, k: Any) -> int:
        """The k of a request."""
        k = self._info.k if k is None else k
        if type(k) is not int or not 0 < k <= self._info.count:
            return self._index.resolve(k).k  # raises, in the index's own words
        return k

    def is_slow_to_prepare(self, rows: Array) -> bool:
        """Whether these images have to be resized, or to pass through an encoder."""
        return self._info.features not in _QUICK_FEATURES or rows.shape[1:] != self.form.shape

    def prepare(self, queries: Any) -> Array:
        """The queries' vectors."""
        return self._index.prepare(queries)

    def ask(self, queries: Any, votes: bool, options: Mapping[str, Any], are_vectors: bool, on_one_thread: bool) -> Any:
        """The votes or the neighbours of images, or of their prepared vectors."""
        index = self._serial if on_one_thread else self._index
        if not are_vectors:
            return index.classify(queries, **options) if votes else index.search(queries, **options)
        settings = index.resolve(**options)
        neighbors = index.search_vectors(queries, settings)
        return index.vote(neighbors, settings) if votes else neighbors

    async def info(self) -> IndexInfo:
        """Describe it."""
        return self._info

    async def description(self) -> bytes:
        """A `DescribeResponse` that holds it alone."""
        return pb.DescribeResponse(indexes=[wire.encode_info(self.served.name, self._info)]).SerializeToString()


class Served:
    """One index, warm."""

    def __init__(self, name: str, index: Index, folder: Path | None, is_in_memory: bool) -> None:
        index.warm()
        self.name, self.index, self.folder = name, index, folder
        self.is_in_memory = is_in_memory  # so that a search never waits for a disk or a network
        self.users = 0  # jobs, writes, and streams that are pinned to it
        self.share = Share()
        self.version = Version(self, index)

    async def latest(self) -> Version:
        """The version that holds every write so far."""
        return self.version

    def write(self, write: Write) -> Written:
        """Make a change, in a thread."""
        raise UnsupportedError("This index takes no writes.")

    def public(self, error: Exception) -> Exception:
        """An error of the index as a caller may see it. Only one that speaks of the request keeps its text."""
        names_folder = self.folder is not None and self.folder.is_absolute() and str(self.folder) in str(error)
        if not isinstance(error, NearvoteError) or (isinstance(error, _OF_THE_REQUEST) and not names_folder):
            return error
        log(logging.ERROR, "call_failed", f"A call failed: {error}", reason=error.reason)
        return type(error)("The index can't answer at present. The server's log has the cause.")

    def close(self) -> None:
        """Release the index now: a failed call's traceback may refer to this object until the next full collection."""
        self.index.close()
        del self.index, self.version


class Catalog:
    """Opens the indexes, and replaces each once its folder holds another that is whole."""

    def __init__(self, sources: Sources, options: ServerOptions, metrics: Metrics) -> None:
        self._sources, self._options, self._metrics = sources, options, metrics
        self._opened: list[Served] = []
        self._failed: dict[str, tuple[object, float]] = {}
        self.served: dict[str, Served] = {}

    def find(self, name: str) -> Served:
        """The index that a request names."""
        if served := self.served.get(name):
            return served
        if not name and len(self.served) == 1:
            return next(iter(self.served.values()))
        names = ", ".join(self.served) or "none"
        if not name and self.served:
            raise InvalidInputError(f"The server holds several indexes, so name one: {names}.")
        raise NotFoundError(f"The server holds no index named {name!r:.220}. It holds: {names}.")

    def healthy(self) -> bool:
        """Whether every index can answer."""
        return all(served.index.healthy() for served in self.served.values())

    async def load(self) -> None:
        """Open and warm every index. One that was only found in a folder does not stop the others."""
        for name, source in (await asyncio.to_thread(self._sources.present)).items():
            opening = self._open if name in self._sources.named else self._replacement
            self._install(await asyncio.to_thread(opening, name, source))

    async def follow(self) -> None:
        """Watch the folders until cancelled. They are polled, since swapped links and network mounts send no events."""
        while True:
            await asyncio.sleep(self._options.reload_seconds)
            present = await asyncio.to_thread(self._sources.present)
            for name, source in present.items():
                if isinstance(source, Path):
                    self._install(await asyncio.to_thread(self._replacement, name, source))
            for name in self.served.keys() - present.keys():
                del self.served[name]
                self._metrics.index.remove(name)
                log(logging.INFO, "dropped", f"No longer serving {name}, whose folder is gone.", index=name)
            while unused := next((one for one in self._opened if self._is_unused(one)), None):
                self._opened.remove(unused)
                await asyncio.to_thread(unused.close)

    def close(self) -> None:
        """Release the indexes that were opened here."""
        while self._opened:
            self._opened.pop().close()

    def _is_unused(self, served: Served) -> bool:
        return served is not self.served.get(served.name) and not served.users

    def _install(self, served: Served | None) -> None:
        if served:
            name, version, count = served.name, served.version.name, len(served.index)
            if name in self.served:
                self._metrics.reloads.labels(name, "loaded").inc()
            self.served[name] = served
            self._metrics.index.labels(name).info({"version": version})
            message = f"Loaded {name}: {count:,} references, version {version}."
            log(logging.INFO, "loaded", message, index=name, version=version, count=count)

    def _open(self, name: str, source: Any) -> Served:
        options = self._options
        if isinstance(source, Index):
            # A copy shares the contents, and keeps them if the caller goes on to change the index.
            return Served(name, copy.copy(source), None, is_in_memory=type(source) is Index)
        if options.ray is None:
            index = Index.open(source, threads=options.threads, mmap=options.mmap or options.workers > 1)
        else:
            from nearvote.cluster import open_on_ray

            index = open_on_ray(source, options.ray, replicas=options.replicas, threads=options.threads)
        try:
            served = Served(name, index, source, is_in_memory=options.ray is None and not options.mmap)
        except BaseException:
            index.close()
            raise
        self._opened.append(served)
        return served

    def _replacement(self, name: str, folder: Any) -> Served | None:
        """The folder's index, if it is another than the one served and can be opened."""
        state = _state_of(folder)
        failed_state, retry_at = self._failed.get(name, (None, 0))
        if state == failed_state and time.monotonic() < retry_at:
            return None
        current = self.served[name].version.name if name in self.served else None
        try:
            return None if stored_version(folder) == current else self._open(name, folder)
        except Exception as error:
            self._failed[name] = (state, time.monotonic() + _RETRY_SECONDS)
            self._metrics.reloads.labels(name, "failed").inc()
            outcome = f"Still serving version {current} of {name}, since its replacement" if current else name
            unexpected = None if isinstance(error, NearvoteError) else error
            message = f"{outcome} can't be used: {error}"
            log(logging.ERROR, "reload_failed", message, exc_info=unexpected, index=name, version=current)
            return None


def _state_of(folder: Path) -> set[tuple[object, ...]]:
    """Changes whenever a file in the folder does, or a link comes to point elsewhere."""
    state: set[tuple[object, ...]] = set()
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):
                status = path.stat()
                state.add((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
    return state
