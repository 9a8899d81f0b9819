"""Embeddings kept on disk, so that commands encode each picture once. It is off unless a caller turns it on."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from nearvote.contract import Array
from nearvote.runtime import Advance, cache_folder

MOST_BYTES = 1 << 30
_SAVED_TOGETHER = 256  # so that an interrupted command loses little
_WAIT_SECONDS = 5
_SIZE_PRAGMAS = ("page_count", "freelist_count", "page_size")

_log = logging.getLogger("nearvote")
_file: Path | None = None  # for the whole process, since its threads encode too


@contextmanager
def caching_embeddings(on: bool = True) -> Iterator[None]:
    """Within this block, use the cache or don't. NEARVOTE_CACHE_EMBEDDINGS=0 keeps it off."""
    global _file
    before, _file = _file, None
    if on and os.environ.get("NEARVOTE_CACHE_EMBEDDINGS", "").lower() not in ("0", "false", "no", "off"):
        _file = cache_folder() / "embeddings.sqlite"
    try:
        yield
    finally:
        _file = before


def through(encoder: object, images: Array, encode: Callable[[Array], Array], advance: Advance) -> Array:
    """`encode(images)`, which is only given those that the cache lacks. `repr(encoder)` must decide its results."""
    if (file := _file) is None:
        return encode(images)
    prefix = xxhash.xxh3_128(repr((encoder, images.shape[1:], images.dtype.str)).encode())
    keys = [_digest(prefix, image) for image in images]
    known = _read(file, keys)
    lacking = list({key: row for row, key in enumerate(keys) if key not in known}.values())
    advance(len(keys) - len(lacking))
    for start in range(0, len(lacking), _SAVED_TOGETHER):
        rows = lacking[start : start + _SAVED_TOGETHER]
        new = {
            keys[row]: vector.astype("<f4").tobytes() for row, vector in zip(rows, encode(images[rows]), strict=True)
        }
        _write(file, new)
        known |= new
    return np.stack([np.frombuffer(known[key], "<f4") for key in keys])


def _digest(prefix: xxhash.xxh3_128, image: Array) -> bytes:
    digest = prefix.copy()
    digest.update(np.ascontiguousarray(image).data)
    return digest.digest()


def _checksum(key: bytes, vector: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + vector)


def _connect(file: Path) -> sqlite3.Connection:
    """A connection for one transaction. None is kept, since neither a thread nor a forked child may share one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.touch(mode=0o600)  # embeddings tell what the pictures show
    database = sqlite3.connect(file, timeout=_WAIT_SECONDS, isolation_level="IMMEDIATE")
    try:
        database.executescript(
            """
            PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, checksum BLOB, vector BLOB);
            CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL) WITHOUT ROWID;
            """
        )
    except sqlite3.Error:
        database.close()
        raise
    return database


@contextmanager
def _tolerating(file: Path) -> Iterator[None]:
    """A cache that is full, locked, read-only or damaged costs only time. A damaged one is started afresh."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        _log.info("Passed over the cache of embeddings in %s: %s.", file.parent, error)
        if type(error) is sqlite3.DatabaseError:
            with suppress(OSError):
                file.unlink()


def _read(file: Path, keys: list[bytes]) -> dict[bytes, bytes]:
    found = {}
    with _tolerating(file), closing(_connect(file)) as database, database:
        database.executemany("UPDATE uses SET time = ? WHERE key = ?", [(time.time(), key) for key in keys])
        for key in keys:
            for checksum, vector in database.execute(
                "SELECT checksum, CAST(vector AS BLOB) FROM vectors WHERE key = ?", [key]
            ):
                if vector and checksum == _checksum(key, vector):
                    found[key] = vector
    return found


def _write(file: Path, vectors: dict[bytes, bytes]) -> None:
    with _tolerating(file), closing(_connect(file)) as database, database:
        rows = [(key, _checksum(key, vector), vector) for key, vector in vectors.items()]
        database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)
        database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, time.time()) for key in vectors])
        pages, free, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in _SIZE_PRAGMAS)
        if (pages - free) * size > MOST_BYTES:  # drop the tenth that was used longest ago
            oldest = "SELECT key FROM uses ORDER BY time, key LIMIT (SELECT count(*) / 10 + ? FROM uses)"
            stale = database.execute(oldest, [len(vectors)]).fetchall()
            database.executemany("DELETE FROM vectors WHERE key = ?", stale)
            database.executemany("DELETE FROM uses WHERE key = ?", stale)
