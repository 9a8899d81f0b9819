"""A shard whose replicas are Ray actors. While Ray restarts a lost one, calls go to the others or are refused."""

import atexit
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from nearvote.cluster.actor import pack, unpack
from nearvote.cluster.failures import is_loss, reraise, summary
from nearvote.contract import Array, DeadlineError, UnavailableError
from nearvote.runtime import seconds_left
from nearvote.search import Found, Mask

_PROBE_SECONDS = 0.5
_INLINE_BYTES = 100_000  # Ray sends smaller arguments with the call, and would store larger ones once for each shard

_log = logging.getLogger("nearvote")
_packed = threading.local()  # this thread's last request, which each shard of an index is sent in turn


@dataclass(eq=False)
class Replica:
    """One actor, and what is known of it."""

    shard: int
    actor: Any
    up: bool = True
    trouble: str = ""  # as last logged
    calls: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)  # in flight

    def mark(self, error: Exception | None) -> None:
        """Note that it answered, or why it did not."""
        trouble = summary(error) if error else ""
        self.up = not trouble
        if trouble != self.trouble:
            self.trouble = trouble
            _log.warning("A replica of shard %d is %s", self.shard, f"down. {trouble}" if trouble else "back.")


class RayShard:
    """See `store.segment.Remote`. Its actors end once it is closed, or no snapshot holds it any more."""

    def __init__(self, number: int, actors: Sequence[Any]) -> None:
        self.number, self.replicas = number, [Replica(number, actor) for actor in actors]
        self.users: set[object] = set()  # the open indexes that share it
        self._closed = threading.Event()
        self._watcher = threading.Thread(
            target=_watch, args=(self.replicas, self._closed), name="nearvote-shard", daemon=True
        )
        self.close = weakref.finalize(self, _end, self.replicas, self._closed, self._watcher)

    def watch(self) -> None:
        """From now on notice a lost replica, and bring a restarted one back."""
        self._watcher.start()
        atexit.register(self.close)  # runs before Ray's own shutdown, which the watcher must not meet

    def healthy(self) -> bool:
        """Whether a replica answers."""
        return self._is_open() and any(replica.up for replica in self.replicas)

    def start(
        self, queries: Array, k: int, recall: float, nprobe: int | None, allowed: Mask | None
    ) -> Callable[[], Found]:
        """Send a search to the least busy replica. If that one is lost meanwhile, the result asks the next."""
        if not self._is_open():
            raise UnavailableError("The index is closed.")
        request, bits = _request(queries, k, recall, nprobe), None if allowed is None else allowed.bits.tobytes()
        tried: list[Replica] = []

        def send() -> Any:
            if not (live := [replica for replica in self.replicas if replica.up and replica not in tried]):
                raise UnavailableError(f"Shard {self.number} is down, and Ray is restarting it.")
            tried.append(min(live, key=lambda replica: len(replica.calls)))
            tried[-1].calls.add(send)
            return tried[-1].actor.search.remote(request, bits)

        def result(call: Any) -> Found:
            while True:
                try:
                    found: Found = unpack(ray.get(call, timeout=seconds_left()))
                    return found
                except ray.exceptions.GetTimeoutError as error:
                    # Its node may have fallen silent, which Ray takes a while to admit. Until its next probe comes
                    # back, calls go to another replica if there is one.
                    if any(replica.up for replica in self.replicas if replica is not tried[-1]):
                        tried[-1].mark(error)
                    raise DeadlineError(f"Shard {self.number} did not answer within the call's deadline.") from None
                except ray.exceptions.RayError as error:
                    if not is_loss(error):
                        reraise(error, f"Shard {self.number} could not answer")
                    tried[-1].mark(error)
                finally:
                    tried[-1].calls.discard(send)
                call = send()

        return partial(result, send())

    def _is_open(self) -> bool:
        return not self._closed.is_set() and bool(ray.is_initialized())


def _request(queries: Array, *options: object) -> Any:
    """The packed search, which is put in Ray's store if it is large, once for all the shards."""
    if len(request := pack((queries, *options))) <= _INLINE_BYTES:
        return request
    if getattr(_packed, "request", None) != request:
        _packed.request, _packed.stored = request, ray.put(request)
    return _packed.stored


def _watch(replicas: list[Replica], closed: threading.Event) -> None:
    """Keep one `load` on its way to each replica."""
    probes: dict[Any, Replica] = {}
    while not closed.wait(_PROBE_SECONDS) and ray.is_initialized():
        waiting = set(probes.values())
        probes |= {replica.actor.load.remote(): replica for replica in replicas if replica not in waiting}
        for probe in ray.wait(list(probes), num_returns=len(probes), timeout=_PROBE_SECONDS)[0]:
            try:
                ray.get(probe)
                probes.pop(probe).mark(None)
            except ray.exceptions.RayError as error:
                probes.pop(probe).mark(error)


def _end(replicas: list[Replica], closed: threading.Event, watcher: threading.Thread) -> None:
    closed.set()
    if watcher.is_alive() and watcher is not threading.current_thread():
        watcher.join()
    if ray.is_initialized():
        for replica in replicas:
            ray.kill(replica.actor)
