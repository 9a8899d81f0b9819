"""The Ray actor that holds one replica of one shard."""

import pickle
from functools import partial
from pathlib import Path

from nearvote.cluster.failures import check_shared
from nearvote.contract import UnavailableError
from nearvote.index.storage.layout import read_shard
from nearvote.index.storage.manifest import MANIFEST, Shard
from nearvote.search import Searcher, Space, Stored

# Ray passes bytes as they are. Left to serialise small arrays itself, it doubles the time of a call.
pack, unpack = partial(pickle.dumps, protocol=5), pickle.loads


class ShardActor:
    """Reads its shard in `load` and not when it is made, since Ray gives up on an actor whose constructor fails."""

    def __init__(self, folder: Path, shard: Shard, space: Stored, threads: int) -> None:
        self._folder, self._shard, self._space, self._threads = folder, shard, space, threads
        self._searcher: Searcher | None = None

    def load(self) -> None:
        """Be ready to search. The checksums keep a restarted actor to the version that the others hold."""
        if self._searcher is None:
            check_shared(self._folder / MANIFEST)
            searcher = read_shard(self._folder, self._shard, Space.restore(self._space), False, self._threads)
            searcher.warm()
            self._searcher = searcher

    def search(self, request: bytes) -> bytes:
        """The shard's k nearest, or all that it has."""
        searcher = self._loaded()
        queries, k, recall, nprobe = unpack(request)
        return pack(
            searcher.search(queries, min(k, len(searcher)), recall=recall, nprobe=nprobe, threads=self._threads)
        )

    def vectors(self, ids: bytes) -> bytes:
        """The references with these ids."""
        return pack(self._loaded().vectors(unpack(ids)))

    def _loaded(self) -> Searcher:
        if self._searcher is None:
            raise UnavailableError("The shard has restarted, and is not loaded yet.")
        return self._searcher
