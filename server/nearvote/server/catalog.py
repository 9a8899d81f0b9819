"""The served indexes by name, each following its folder, or replaced when that holds another."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from nearvote.contract import InvalidInputError, NearvoteError, NotFoundError
from nearvote.index import Index
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.server.served import Served, Version
from nearvote.server.sources import Sources

_RETRY_SECONDS = 60  # for a replacement that failed and has not changed since: the cause may have been memory or Ray


class Catalog:
    """Opens the indexes, and replaces each once its folder holds another that is whole."""

    def __init__(self, sources: Sources, options: ServerOptions, metrics: Metrics) -> None:
        self._sources, self._options, self._metrics = sources, options, metrics
        self._opened: list[Served] = []
        self._failed: dict[str, tuple[object, float]] = {}
        self._announced: dict[str, str] = {}  # the version of each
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
            if name in self._sources.named:
                self._install(await asyncio.to_thread(self._open, name, source))
            else:
                await self._look_at(name, source)

    async def follow(self) -> None:
        """Watch the folders until cancelled. They are polled, since swapped links and network mounts send no events."""
        while True:
            await asyncio.sleep(self._options.reload_seconds)
            present = await asyncio.to_thread(self._sources.present)
            for name, source in present.items():
                await self._look_at(name, source)
            for name in self.served.keys() - present.keys():
                del self.served[name], self._announced[name]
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

    async def _look_at(self, name: str, source: Index | Path) -> None:
        if isinstance(source, Path) and (served := await asyncio.to_thread(self._current, name, source)):
            served.is_following = True
            self._install(served)
        if name in self.served:
            self._announce(await self.served[name].latest(), is_new=False)

    def _install(self, served: Served) -> None:
        if served is not self.served.get(served.name):
            self.served[served.name] = served
            self._announce(served.version, is_new=True)

    def _announce(self, version: Version, is_new: bool) -> None:
        name, known = version.served.name, self._announced.get(version.served.name)
        if version.name != known:
            self._announced[name] = version.name
            self._metrics.index.labels(name).info({"version": version.name})
            if is_new or not self._options.writable:  # whose versions come with every write
                self._metrics.reloads.labels(name, "loaded").inc(known is not None)
                message = f"Loaded {name}: {version.count:,} references, version {version.name}."
                log(logging.INFO, "loaded", message, index=name, version=version.name, count=version.count)

    def _open(self, name: str, source: Index | Path) -> Served:
        options = self._options
        if isinstance(source, Index):
            return Served(name, source if options.writable else source.pinned(), None, options)
        if options.ray is None:
            # Workers map the files to share them. Opening reads them whole, so they are in memory all the same.
            is_mapped = options.mmap or options.workers > 1
            index = Index.open(source, writable=options.writable, threads=options.threads, mmap=is_mapped)
        else:
            from nearvote.cluster import open_on_ray

            index = open_on_ray(
                source, options.ray, replicas=options.replicas, writable=options.writable, threads=options.threads
            )
        try:
            served = Served(name, index, source.absolute(), options)
        except BaseException:
            index.close()
            raise
        self._opened.append(served)
        return served

    def _current(self, name: str, folder: Path) -> Served | None:
        """The folder's index: the one that is served, caught up, or else another. None if that can't be had."""
        state, served = _state_of(folder), self.served.get(name)
        failed_state, retry_at = self._failed.get(name, (None, 0))
        if state == failed_state and time.monotonic() < retry_at:
            return None
        try:
            if not served or served.index.is_replaced():
                return self._open(name, folder)
            served.index.refresh()
            return served
        except Exception as error:
            self._failed[name] = (state, time.monotonic() + _RETRY_SECONDS)
            self._metrics.reloads.labels(name, "failed").inc()
            current = served and served.version.name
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
