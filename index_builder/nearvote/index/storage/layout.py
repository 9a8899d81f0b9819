"""How the contents of an index map to a manifest and data files, and back."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

from nearvote.contract import DamagedIndexError, StorageError, UnsupportedError
from nearvote.features.pipeline import Pipeline
from nearvote.index.catalog import Catalog
from nearvote.index.confidence import Confidence
from nearvote.index.contents import Contents, Rejection
from nearvote.index.learning import Learned
from nearvote.index.options import Settings
from nearvote.index.shards import Engine, Shards, each
from nearvote.index.storage.files import read_array, stored_bytes, write_array
from nearvote.index.storage.folder import Writer
from nearvote.index.storage.manifest import Manifest, Part, Shard, read_manifest
from nearvote.search import Searcher, Space, Stored, restore_searcher


class StoredShards(Shards):
    """Shards that stay in their folder. A search maps one at a time, and saving there again writes none of them.

    Only the holder of the folder's lock can count on the files staying.
    """

    def __init__(self, folder: Path, records: list[Shard], space: Space, threads: int) -> None:
        kinds, sizes = [shard["kind"] for shard in records], [shard["count"] for shard in records]
        super().__init__(kinds, sizes, lambda number: read_shard(folder, records[number], space, True, threads))
        self.folder, self.records = folder, records


def save_contents(contents: Contents, writer: Writer, threads: int) -> Manifest:
    """Write what the folder lacks, and commit."""
    folder, searcher = writer.folder, contents.searcher
    if isinstance(searcher, StoredShards) and searcher.folder == folder:
        shards = searcher.records
    else:
        shards = [write_shard(folder, number, part, threads) for number, part in enumerate(_searchers(contents))]
    manifest = Manifest(
        version=contents.version,
        metric=contents.metric,
        normalize=contents.normalize,
        defaults=asdict(contents.defaults),
        rejection=asdict(contents.rejection),
        intake=contents.pipeline.export(),
        catalog=_write_part(folder, "catalog", contents.catalog.export(), 1),
        space=_write_part(folder, "space", contents.space.export(), 1),
        shards=shards,
    )
    manifest["fitted"] = {name: _write_part(folder, name, part, 1) for name, part in _fitted(contents, threads).items()}
    writer.commit(manifest)
    return manifest


def write_shard(folder: Path, number: int, searcher: Searcher, threads: int) -> Shard:
    """Write one shard's files."""
    part = _write_part(folder, f"shard{number}", searcher.export(), threads)
    return Shard(kind=searcher.kind, count=len(searcher), settings=part["settings"], files=part["files"])


def read_shard(folder: Path, shard: Shard, space: Space, mapped: bool, threads: int) -> Searcher:
    """Read and verify one shard's files."""
    return restore_searcher(_read_part(folder, shard, mapped, threads), space)


def open_contents(folder: Path, open_shards: Callable[[Manifest, Space], Engine]) -> tuple[Contents, Manifest]:
    """Read and verify the folder's index. If a writer commits meanwhile, and clears old files, read its version."""
    manifest = read_manifest(folder)
    while True:
        try:
            return _read_contents(folder, manifest, open_shards), manifest
        except (DamagedIndexError, StorageError):
            tried, manifest = manifest, read_manifest(folder)
            if manifest == tried:
                raise


def local_shards(folder: Path, mapped: bool, threads: int, manifest: Manifest, space: Space) -> Engine:
    """Open every shard in this process."""
    return Shards.of([read_shard(folder, shard, space, mapped, threads) for shard in manifest["shards"]])


def editable_shards(folder: Path, threads: int, manifest: Manifest, space: Space) -> Engine:
    """Open what a change needs. Of a sharded index only the defaults can change, so its shards stay unread."""
    if len(manifest["shards"]) > 1:
        return StoredShards(folder, manifest["shards"], space, threads)
    return local_shards(folder, True, threads, manifest, space)


def stored_size(contents: Contents, threads: int) -> int:
    """The bytes that the data files take, or would take."""
    shared = contents.catalog.export(), contents.space.export(), *_fitted(contents, threads).values()
    parts = chain(shared, (searcher.export() for searcher in _searchers(contents)))
    return sum(stored_bytes(name, array) for part in parts for name, array in part.arrays.items())


def _fitted(contents: Contents, threads: int) -> dict[str, Stored]:
    parts = {"confidence": contents.confidence.export(partial(contents.gather, threads))}
    return {**parts, "learned": contents.learned.export()} if contents.learned else parts


def _searchers(contents: Contents) -> Iterable[Searcher]:
    searcher = contents.searcher
    if isinstance(searcher, Searcher):
        return [searcher]
    if isinstance(searcher, Shards):
        return map(searcher.part, range(len(searcher.sizes)))
    raise UnsupportedError("This index's shards are on a cluster. Change it in its folder, with Index.edit.")


def _read_contents(folder: Path, manifest: Manifest, open_shards: Callable[[Manifest, Space], Engine]) -> Contents:
    space = Space.restore(_read_part(folder, manifest["space"], False, 1))
    # Only a new fit reads all of the learned part's features, so they stay on disk.
    fitted = {name: _read_part(folder, part, name == "learned", 1) for name, part in manifest.get("fitted", {}).items()}
    return Contents(
        metric=manifest["metric"],
        normalize=manifest["normalize"],
        pipeline=Pipeline.restore(manifest["intake"], folder),
        space=space,
        catalog=Catalog.restore(_read_part(folder, manifest["catalog"], False, 1)),
        searcher=open_shards(manifest, space),
        defaults=Settings(**manifest["defaults"]),
        rejection=Rejection(**manifest["rejection"]),
        learned=Learned.restore(fitted["learned"]) if "learned" in fitted else None,
        confidence=Confidence.restore(fitted["confidence"]) if "confidence" in fitted else Confidence(),
        version=manifest["version"],
    )


def _write_part(folder: Path, group: str, stored: Stored, threads: int) -> Part:
    files = each(lambda name: write_array(folder, group, name, stored.arrays[name]), list(stored.arrays), threads)
    return Part(settings=stored.settings, files=dict(zip(stored.arrays, files, strict=True)))


def _read_part(folder: Path, part: Part, mapped: bool, threads: int) -> Stored:
    arrays = each(lambda file: read_array(folder, file, mapped), list(part["files"].values()), threads)
    return Stored(part["settings"], dict(zip(part["files"], arrays, strict=True)))
