"""An index whose shards are on Ray. Its tombstones, its tail and its small segments stay in this process."""

import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet, WeakValueDictionary

import ray

from nearvote.cluster.actor import ShardActor, pack
from nearvote.cluster.failures import reraise
from nearvote.cluster.placement import place
from nearvote.cluster.shards import RayShard
from nearvote.contract import UnavailableError
from nearvote.index import Index
from nearvote.index.upkeep import UPKEEP
from nearvote.runtime import step
from nearvote.search import Space
from nearvote.store import FolderStore, Loader
from nearvote.store.manifest import SegmentRecord

_START_SECONDS = 120  # for Ray to find room for the actors and start them; reading a shard may take any time

_Actor = ray.remote(max_restarts=-1, enable_task_events=False)(ShardActor)
_running: "WeakValueDictionary[tuple[object, ...], RayShard]" = WeakValueDictionary()
_sharing = threading.Lock()


class _Placer:
    """Starts one index's actors. A shard that another open index holds from the same files is shared with it."""

    def __init__(self, folder: Path, replicas: int, threads: int | None) -> None:
        self._folder, self._replicas, self._threads = folder, replicas, threads
        self._shards: WeakSet[RayShard] = WeakSet()

    def __call__(self, records: Sequence[SegmentRecord], space: Space) -> list[RayShard]:
        stored = space.export()
        shared = (
            self._folder,
            self._replicas,
            self._threads,
            pack((stored.settings, [array.tobytes() for array in stored.arrays.values()])),
        )
        shards, new = [], []
        with _sharing:
            for number, (record, places) in enumerate(zip(records, place(len(records), self._replicas), strict=True)):
                engine = record["parts"]["engine"]
                shard = _running.get(key := (*shared, json.dumps(engine, sort_keys=True)))
                if shard is None or not shard.users:
                    memory = sum(file["bytes"] for file in engine["files"].values())
                    actors = [
                        _Actor.options(memory=memory, **options).remote(
                            self._folder, engine, stored, self._threads or share
                        )
                        for options, share in places
                    ]
                    shard = _running[key] = RayShard(number, actors)
                    new.append(shard)
                shard.users.add(self)
                self._shards.add(shard)
                shards.append(shard)
        try:
            _load([replica.actor for shard in shards for replica in shard.replicas if replica.up])
        except BaseException:
            self.release(new)
            raise
        for shard in new:
            shard.watch()
        return shards

    def release(self, shards: Sequence[RayShard] | None = None) -> None:
        """End the actors, of these shards or of all, that no other index uses."""
        with _sharing:
            for shard in list(self._shards) if shards is None else shards:
                shard.users.discard(self)
                if not shard.users:
                    shard.close()


def _load(actors: list[Any]) -> None:
    try:
        with step("Loading shards on Ray", len(actors)) as advance:
            ray.get([actor.__ray_ready__.remote() for actor in actors], timeout=_START_SECONDS)
            for loading in [actor.load.remote() for actor in actors]:
                ray.get(loading)
                advance(1)
    except ray.exceptions.GetTimeoutError as error:
        raise UnavailableError(
            f"Ray found no room for all {len(actors)} actors in {_START_SECONDS} s. "
            "Add nodes or memory, or use fewer replicas."
        ) from error
    except ray.exceptions.RayError as error:
        reraise(error, "A shard could not be loaded")


class RayIndex(Index):
    """An `Index` that holds actors until it is closed."""

    _placer: _Placer | None = None  # a pinned copy has none

    @classmethod
    def placed(cls, folder: Path, replicas: int, actor_threads: int | None, writable: bool, threads: int) -> Self:
        """Open a folder. This process maps the shards' files, and reads them only to merge or to fetch vectors."""
        placer = _Placer(folder, replicas, actor_threads)
        try:
            index = cls(FolderStore(Loader(folder, threads, "lazy", placer), UPKEEP, writable=writable), threads)
        except BaseException:
            placer.release()
            raise
        index._placer = placer
        return index

    def close(self) -> None:
        super().close()
        if self._placer:
            self._placer.release()
