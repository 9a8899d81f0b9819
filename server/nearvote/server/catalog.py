"""The served indexes by name, each following its folder."""

import asyncio
import copy
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from nearvote.contract import Form, InvalidInputError, NearvoteError, NotFoundError, wire
from nearvote.index import Index, stored_version
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.v1 import classifier_pb2 as pb

Source: TypeAlias = Index | str | os.PathLike[str]

_RETRY_SECONDS = 60  # for a replacement that failed and has not changed since: the cause may have been memory or Ray


class Served:
    """One version of one index, warm."""

    def __init__(self, name: str, index: Index, is_in_memory: bool) -> None:
        index.warm()
        self.name, self.index, self.info = name, index, index.info()
        self.serial = copy.copy(index)  # the same contents, for work too small to share between threads
        self.serial.threads = 1
        self.users = 0  # admitted jobs, and streams that are pinned to it
        self.form = Form.of(self.info)
        self.is_in_memory = is_in_memory  # so that a search never waits for a disk or a network

    @cached_property
    def description(self) -> pb.IndexInfo:
        """What `Describe` says of it."""
        return wire.encode_info(self.name, self.info)

    @cached_property
    def classes(self) -> bytes:
        """The part of a reply that lists all classes."""
        return wire.encode_classes(self.index.classes)

    def close(self) -> None:
        """Release the index now: a failed call's traceback may refer to this object until the next full collection."""
        self.index.close()
        del self.index, self.serial


class Catalog:
    """Opens the indexes, and replaces each once its folder holds another version that is whole."""

    def __init__(self, sources: Mapping[str, Source], options: ServerOptions, metrics: Metrics) -> None:
        if not sources:
            raise InvalidInputError("There is no index to serve.")
        for name, source in sources.items():
            if not re.fullmatch(r"[^/]{1,200}", name) or not name.isprintable():
                raise InvalidInputError(f"{name!r} can't be an index's name. Give 1 to 200 characters without a slash.")
            if not isinstance(source, Index):
                stored_version(source)  # a wrong path fails before anything listens or loads
        self._sources, self._options, self._metrics = dict(sources), options, metrics
        self._opened: list[Served] = []
        self._failed: dict[str, tuple[object, float]] = {}
        self.served: dict[str, Served] = {}

    def find(self, name: str) -> Served:
        """The index that a request names."""
        if served := self.served.get(name):
            return served
        if not name and len(self.served) == 1:
            return next(iter(self.served.values()))
        names = ", ".join(self.served)
        if not name:
            raise InvalidInputError(f"The server holds several indexes, so name one: {names}.")
        raise NotFoundError(f"The server holds no index named {name!r:.220}. It holds: {names}.")

    def healthy(self) -> bool:
        """Whether every index can answer."""
        return all(served.index.healthy() for served in self.served.values())

    async def load(self) -> None:
        """Open and warm every index."""
        for name in self._sources:
            self._install(await asyncio.to_thread(self._open, name))

    async def follow(self) -> None:
        """Watch the folders until cancelled. They are polled, since swapped links and network mounts send no events."""
        while True:
            await asyncio.sleep(self._options.reload_seconds)
            for name, source in self._sources.items():
                if not isinstance(source, Index):
                    self._install(await asyncio.to_thread(self._replacement, name, Path(source)))
            while unused := next((one for one in self._opened if self._is_unused(one)), None):
                self._opened.remove(unused)
                await asyncio.to_thread(unused.close)

    def close(self) -> None:
        """Release the indexes that were opened here."""
        while self._opened:
            self._opened.pop().close()

    def _is_unused(self, served: Served) -> bool:
        return served is not self.served[served.name] and not served.users

    def _install(self, served: Served | None) -> None:
        if served:
            name, info = served.name, served.info
            if name in self.served:
                self._metrics.reloads.labels(name, "loaded").inc()
            self.served[name] = served
            self._metrics.index.labels(name).info({"version": info.version})
            message = f"Loaded {name}: {info.count:,} references, version {info.version}."
            log(logging.INFO, "loaded", message, index=name, version=info.version, count=info.count)

    def _open(self, name: str) -> Served:
        source, options = self._sources[name], self._options
        if isinstance(source, Index):
            # A copy shares the contents, and keeps them if the caller goes on to change the index.
            return Served(name, copy.copy(source), is_in_memory=type(source) is Index)
        if options.ray is None:
            index = Index.open(source, threads=options.threads, mmap=options.mmap)
        else:
            from nearvote.cluster import open_on_ray

            index = open_on_ray(source, options.ray, replicas=options.replicas, threads=options.threads)
        try:
            served = Served(name, index, is_in_memory=options.ray is None and not options.mmap)
        except BaseException:
            index.close()
            raise
        self._opened.append(served)
        return served

    def _replacement(self, name: str, folder: Path) -> Served | None:
        """The folder's index, if it is another than the one served and can be opened."""
        state = _state_of(folder)
        failed_state, retry_at = self._failed.get(name, (None, 0))
        if state == failed_state and time.monotonic() < retry_at:
            return None
        current = self.served[name].info.version
        try:
            return None if stored_version(folder) == current else self._open(name)
        except Exception as error:
            self._failed[name] = (state, time.monotonic() + _RETRY_SECONDS)
            self._metrics.reloads.labels(name, "failed").inc()
            message = f"Still serving version {current} of {name}, since its replacement can't be used: {error}"
            unexpected = None if isinstance(error, NearvoteError) else error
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
