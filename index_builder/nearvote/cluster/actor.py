"""The Ray actor that holds one replica of one shard."""

import pickle
from functools import lru_cache, partial
from pathlib import Path

from nearvote.cluster.failures import check_shared
from nearvote.contract import UnavailableError
from nearvote.search import Mask, Searcher, Space, Stored, restore_searcher
from nearvote.store.layout import open_part
from nearvote.store.manifest import MANIFEST, Part

# Ray passes bytes as they are. Left to serialise small arrays itself, it doubles the time of a call.
pack, unpack = partial(pickle.dumps, protocol=5), pickle.loads

_MASKS = 16  # that an actor keeps, with what its searcher has derived from them


class ShardActor:
    """Reads its shard in `load` and not when it is made, since Ray gives up on an actor whose constructor fails."""

    def __init__(self, folder: Path, engine: Part, space: Stored, threads: int) -> None:
        self._folder, self._engine, self._space, self._threads = folder, engine, space, threads
        self._searcher: Searcher | None = None
        self._mask = lru_cache(_MASKS)(Mask.from_bytes)

    def load(self) -> None:
        """Be ready to search. The checksums keep a restarted actor to the version that the others hold."""
        if self._searcher is None:
            check_shared(self._folder / MANIFEST)
            stored = open_part(self._folder, self._engine, False, self._threads)()
            searcher = restore_searcher(stored, Space.restore(self._space))
            searcher.warm()
            self._searcher = searcher

    def search(self, request: bytes, bits: bytes | None) -> bytes:
        """The shard's k nearest among the rows that the mask's `bits` allow."""
        if (searcher := self._searcher) is None:
            raise UnavailableError("The shard has restarted, and is not loaded yet.")
        queries, k, recall, nprobe = unpack(request)
        allowed = None if bits is None else self._mask(bits, len(searcher))
        return pack(searcher.search(queries, k, recall=recall, nprobe=nprobe, allowed=allowed, threads=self._threads))
