"""An index whose shards are Ray actors. While Ray restarts a lost one, calls go to its replicas or are refused."""

import atexit
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ray

from nearvote.cluster.actor import ShardActor, pack, unpack
from nearvote.cluster.failures import is_loss, reraise, summary
from nearvote.cluster.placement import place
from nearvote.contract import Array, UnavailableError
from nearvote.index import Index
from nearvote.index.shards import Sharded
from nearvote.index.storage.manifest import Manifest
from nearvote.runtime import step
from nearvote.search import Found, Space, merge

_START_SECONDS = 120  # for Ray to find room for the actors and start them; reading a shard may take any time
_PROBE_SECONDS = 0.5
_INLINE_BYTES = 100_000  # Ray sends smaller arguments with the call, and would store larger ones once for each shard

_log = logging.getLogger("nearvote")
_Actor = ray.remote(max_restarts=-1, enable_task_events=False)(ShardActor)


@dataclass(eq=False)
class _Replica:
    shard: int
    actor: Any
    up: bool = True
    calls: int = 0  # in flight
    trouble: str = ""  # as last logged


class RayShards(Sharded):
    """Sends each batch to one replica of every shard, and merges only if all have answered."""

    def __init__(self, folder: Path, replicas: int, threads: int | None, manifest: Manifest, space: Space) -> None:
        records = manifest["shards"]
        super().__init__([shard["kind"] for shard in records], [shard["count"] for shard in records])
        self._counting = threading.Lock()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="nearvote-shards", daemon=True)
        self._replicas: list[list[_Replica]] = []
        for number, (shard, places) in enumerate(zip(records, place(len(records), replicas), strict=True)):
            memory = sum(file["bytes"] for file in shard["files"].values())
            actors = [
                _Actor.options(memory=memory, **options).remote(folder, shard, space.export(), threads or share)
                for options, share in places
            ]
            self._replicas.append([_Replica(number, actor) for actor in actors])
        self._all = [replica for copies in self._replicas for replica in copies]
        try:
            self._load()
        except BaseException:
            self.close()
            raise
        self._watcher.start()
        atexit.register(self.close)  # runs before Ray's own shutdown, which the watcher must not meet

    def search(
        self, queries: Array, k: int, *, recall: float = 1, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        self._check_open()
        request = pack((queries, k, recall, nprobe))
        sent = ray.put(request) if len(request) > _INLINE_BYTES else request
        return merge(self._ask("search", dict.fromkeys(range(len(self.sizes)), sent)), k)

    def vectors(self, ids: Array) -> Array:
        self._check_open()
        return self.gather(
            ids, lambda wanted: self._ask("vectors", {shard: pack(own) for shard, own in wanted.items()})
        )

    def warm(self) -> None:
        """The actors warmed themselves as they loaded."""

    def healthy(self) -> bool:
        """Whether every shard has a replica that answers."""
        return self._is_open() and all(any(copy.up for copy in copies) for copies in self._replicas)

    def close(self) -> None:
        """End the actors."""
        self._closed.set()
        atexit.unregister(self.close)
        if self._watcher.is_alive():
            self._watcher.join()
        if ray.is_initialized():
            for replica in self._all:
                ray.kill(replica.actor)

    def _is_open(self) -> bool:
        return not self._closed.is_set() and bool(ray.is_initialized())

    def _check_open(self) -> None:
        if not self._is_open():
            raise UnavailableError("The index is closed.")

    def _load(self) -> None:
        try:
            with step("Loading shards on Ray", len(self._all)) as advance:
                ray.get([replica.actor.__ray_ready__.remote() for replica in self._all], timeout=_START_SECONDS)
                for loading in [replica.actor.load.remote() for replica in self._all]:
                    ray.get(loading)
                    advance(1)
        except ray.exceptions.GetTimeoutError as error:
            raise UnavailableError(
                f"Ray found no room for all {len(self._all)} actors in {_START_SECONDS} s. "
                "Add nodes or memory, or use fewer replicas."
            ) from error
        except ray.exceptions.RayError as error:
            reraise(error, "A shard could not be loaded")

    def _ask(self, method: str, requests: Mapping[int, Any]) -> list[Any]:
        """Each named shard's answer, from whichever of its replicas gives one."""
        answers: dict[int, Any] = {}
        failed: list[_Replica] = []
        while len(answers) < len(requests):
            chosen = self._claim([shard for shard in requests if shard not in answers], failed)
            try:
                calls = [getattr(replica.actor, method).remote(requests[replica.shard]) for replica in chosen]
                for replica, call in zip(chosen, calls, strict=True):
                    try:
                        answers[replica.shard] = unpack(ray.get(call))
                    except ray.exceptions.RayError as error:
                        if not is_loss(error):
                            reraise(error, f"Shard {replica.shard} could not answer")
                        self._mark(replica, error)
                        failed.append(replica)
            finally:
                with self._counting:
                    for replica in chosen:
                        replica.calls -= 1
        return [answers[shard] for shard in requests]

    def _claim(self, shards: list[int], failed: list[_Replica]) -> list[_Replica]:
        """The least busy live replica of each of these shards."""
        chosen = []
        with self._counting:
            for shard in shards:
                live = [replica for replica in self._replicas[shard] if replica.up and replica not in failed]
                if not live:
                    raise UnavailableError(f"Shard {shard} of {len(self.sizes)} is down, and Ray is restarting it.")
                chosen.append(min(live, key=lambda replica: replica.calls))
            for replica in chosen:
                replica.calls += 1
        return chosen

    def _watch(self) -> None:
        """Keep one `load` on its way to each replica. That notices a loss, and brings a restarted actor back."""
        probes: dict[Any, _Replica] = {}
        while not self._closed.wait(_PROBE_SECONDS) and ray.is_initialized():
            waiting = set(probes.values())
            probes |= {replica.actor.load.remote(): replica for replica in self._all if replica not in waiting}
            for probe in ray.wait(list(probes), num_returns=len(probes), timeout=_PROBE_SECONDS)[0]:
                try:
                    ray.get(probe)
                    self._mark(probes.pop(probe), None)
                except ray.exceptions.RayError as error:
                    self._mark(probes.pop(probe), error)

    def _mark(self, replica: _Replica, error: Exception | None) -> None:
        trouble = summary(error) if error else ""
        replica.up = not trouble
        if trouble != replica.trouble and not self._closed.is_set():
            replica.trouble = trouble
            _log.warning("A replica of shard %d is %s", replica.shard, f"down. {trouble}" if trouble else "back.")


class RayIndex(Index):
    """An `Index` that searches through `RayShards`."""

    def healthy(self) -> bool:
        return cast(RayShards, self._contents.searcher).healthy()

    def close(self) -> None:
        cast(RayShards, self._contents.searcher).close()
