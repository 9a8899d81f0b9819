"""How a snapshot maps to a manifest and data files, and back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from nearvote.contract import Array, DamagedIndexError, NotFoundError, is_text
from nearvote.features.learning import LearnedMetric
from nearvote.features.pipeline import Pipeline
from nearvote.runtime import run_parts
from nearvote.search import Mask, Space, Stored, restore_searcher
from nearvote.store.columns import NO_VALUES, Blobs, Column, Field
from nearvote.store.compaction import in_order
from nearvote.store.files import open_array, stored_bytes, write_array
from nearvote.store.geometry import Geometry
from nearvote.store.labels import REMOVED, Labels
from nearvote.store.manifest import Location, Manifest, OpenManifest, Part, SegmentRecord, as_folder
from nearvote.store.members import Member
from nearvote.store.segment import NAMES, NOTHING, Lazy, Remote, Segment
from nearvote.store.snapshot import Drift, Shown, Snapshot

Placer: TypeAlias = Callable[[Sequence[SegmentRecord], Space], Sequence[Remote]]
"""Puts the shards of these records on a cluster."""

_OWN_PARTS = ("catalog", "space", "learned", "receipts")  # any other is one of `Snapshot.parts`
_sizes: "WeakKeyDictionary[Segment, int]" = WeakKeyDictionary()


def stored_version(path: Location) -> str:
    """The version that the folder holds now. Reads only the manifest and the log."""
    return stored_state(as_folder(path), must_exist=True)[1] or ""


def stored_state(folder: Path, must_exist: bool = False) -> tuple[str | None, str | None]:
    """The identity and the version of the folder's index, or None for each if it has none."""
    while True:
        try:
            manifest = OpenManifest(folder)
        except NotFoundError:
            if must_exist:
                raise
            return None, None
        try:
            if log := manifest.open_log():
                log.read()
                log.check_end()
            return manifest.identity, log.version if log else manifest.content["version"]
        except DamagedIndexError:
            if manifest.is_current():
                raise


def write_snapshot(snapshot: Snapshot, folder: Path, threads: int, *, reuse: bool) -> Manifest:
    """Write the data files, but for those of segments that came from this folder if `reuse` is set."""
    segments = []
    for segment in (member.segment for member in snapshot.members):
        kept = segment.record["parts"] if reuse and segment.record else {}
        parts = {name: write_part(folder, name, part, threads) for name, part in _segment_parts(segment, kept)}
        segments.append(SegmentRecord(kind=segment.kind, trained=segment.trained, parts={**kept, **parts}))
    geometry = snapshot.geometry
    return Manifest(
        identity=snapshot.identity,
        version=snapshot.version,
        log=None,
        pipeline=snapshot.pipeline.export(),
        geometry={"normalize": geometry.normalize, "kind": geometry.kind, "nlist": geometry.nlist},
        fields=list(snapshot.fields),
        settings=dict(snapshot.settings),
        drift=list(snapshot.drift),
        parts={name: write_part(folder, name, part, 1) for name, part in _shared_parts(snapshot).items()},
        segments=segments,
    )


def write_part(folder: Path, group: str, stored: Stored, threads: int) -> Part:
    """Write the arrays of one part."""
    files = _each(lambda name: write_array(folder, group, name, stored.arrays[name]), list(stored.arrays), threads)
    return Part(settings=stored.settings, files=files)


def open_part(folder: Path, part: Part, mapped: bool, threads: int) -> Lazy[Stored]:
    """Open a part's files now, so that they outlast their names. They are verified at the first use."""
    opened = {name: open_array(folder, file, mapped) for name, file in part["files"].items()}
    return Lazy(lambda: Stored(part["settings"], _each(lambda name: opened[name](), list(opened), threads)))


def stored_size(snapshot: Snapshot) -> int:
    """The bytes that the data files take, or would take."""
    size = sum(map(_size, _shared_parts(snapshot, np.broadcast_to(np.int32(0), snapshot.next_id)).values()))
    for segment in (member.segment for member in snapshot.members):
        if segment not in _sizes:  # measuring can copy a FAISS index
            written = segment.record["parts"] if segment.record else {}
            _sizes[segment] = sum(_size(part) for _, part in _segment_parts(segment, written)) + sum(
                file["bytes"] for part in written.values() for file in part["files"].values()
            )
        size += _sizes[segment]
    return size


@dataclass(frozen=True)
class Loader:
    """Opens a folder's segments: `read` into memory, or `map`ped, or mapped and verified only as they are used."""

    folder: Path
    threads: int
    access: Literal["read", "map", "lazy"] = "read"
    place: Placer | None = None

    def snapshot(self, manifest: Manifest, previous: Snapshot | None = None) -> Snapshot:
        """The manifest's snapshot. Whatever `previous` holds of the same files is not read again."""
        parts, before = manifest["parts"], previous.manifest["parts"] if previous and previous.manifest else {}

        def read(name: str) -> Stored:
            return open_part(self.folder, parts[name], False, 1)()

        def is_same(*names: str) -> bool:
            return all(parts.get(name) == before.get(name) for name in names)

        if previous and is_same("space", "learned"):
            geometry, held = previous.geometry, [member.segment for member in previous.members]
        else:
            learned = LearnedMetric.restore(*read("learned")) if "learned" in parts else None
            geometry, held = Geometry(Space.restore(read("space")), learned=learned, **manifest["geometry"]), []
        others = sorted({*parts, *before} - {*_OWN_PARTS})
        if previous and is_same(*others):
            extra, memo = previous.parts, previous.memo
        else:
            extra, memo = {name: read(name) for name in others if name in parts}, {}

        catalog = read("catalog").arrays
        positions, names = catalog["positions"], _names_of_format_1(catalog)
        members = []
        for segment in self.segments(manifest["segments"], geometry.space, held):
            if names is not None:
                segment = _with_names(segment, names)
            alive = positions[segment.ids] != REMOVED
            members.append(Member(segment, None if alive.all() else Mask(alive)))
        pipeline = Pipeline.restore(manifest["pipeline"], self.folder)
        return Snapshot(
            previous.pipeline if previous and previous.pipeline.export() == pipeline.export() else pipeline,
            geometry,
            Labels.of(catalog["classes"].tolist(), positions),
            in_order(members),
            tuple(manifest["fields"]),
            manifest["settings"],
            Shown(None if names is None else {NAMES: Column(names)}),
            extra,
            memo,
            Drift(*manifest["drift"]),
            Field.restore(read("receipts").arrays, "ids") if "receipts" in parts else NO_VALUES,
            manifest["identity"],
            manifest["version"],
            manifest,
        )

    def segments(self, records: Sequence[SegmentRecord], space: Space, held: Sequence[Segment] = ()) -> list[Segment]:
        """The segments of these records. Any that is among `held` is taken from there."""
        found = [next((one for one in held if one.record == record), None) for record in records]
        segments = [one or self._segment(record, space) for one, record in zip(found, records, strict=True)]
        if self.place and (new := [at for at, one in enumerate(segments) if one.is_shard and not one.remote]):
            for at, remote in zip(new, self.place([records[at] for at in new], space), strict=True):
                segments[at] = replace(segments[at], remote=remote)
        return segments

    def _segment(self, record: SegmentRecord, space: Space) -> Segment:
        parts, is_mapped = record["parts"], self.access != "read"

        def opened(name: str, restore: Callable[[Stored], Any], mapped: bool = True) -> Lazy[Any]:
            if name not in parts:
                return NOTHING
            part = open_part(self.folder, parts[name], mapped, self.threads)
            return Lazy(lambda: restore(part()))

        files = parts["engine"]["files"]
        segment = Segment(
            open_array(self.folder, files["ids"], is_mapped)(),
            record["kind"],
            np.dtype(files["references"]["dtype"]),
            opened("engine", lambda stored: restore_searcher(stored, space), is_mapped),
            opened("fields", _restore_fields, is_mapped) if "fields" in parts else Lazy.of({}),
            # Only a new fit or a merge reads all of these two, so they stay on disk.
            opened("unlearned", lambda stored: stored.arrays["features"]),
            opened("pictures", lambda stored: Blobs.restore(stored.arrays, "kept")),
            record["trained"],
            record,
        )
        if self.access != "lazy":
            segment.engine(), segment.fields(), segment.unlearned()
        return segment


def _shared_parts(snapshot: Snapshot, positions: Array | None = None) -> dict[str, Stored]:
    classes, geometry = snapshot.labels.classes.labels, snapshot.geometry
    catalog = {
        "classes": classes.astype(str) if is_text(classes) else classes,
        "positions": snapshot.positions(snapshot.everything) if positions is None else positions,
    }
    parts = {"catalog": Stored({}, catalog), "space": geometry.space.export(), **snapshot.parts}
    if geometry.learned:
        parts["learned"] = Stored(*geometry.learned.export())
    if len(snapshot.receipts):
        parts["receipts"] = Stored({}, snapshot.receipts.export("ids"))
    return parts


def _segment_parts(segment: Segment, written: Mapping[str, Part]) -> Iterator[tuple[str, Stored]]:
    if "engine" not in written:
        yield "engine", segment.engine().export()
    if "fields" not in written and (fields := sorted(segment.fields().items())):
        arrays = [field.export(str(place)) for place, (_, field) in enumerate(fields)]
        yield "fields", Stored({"keys": [key for key, _ in fields]}, {k: v for one in arrays for k, v in one.items()})
    if "unlearned" not in written and (features := segment.unlearned()) is not None:
        yield "unlearned", Stored({}, {"features": features})
    if "pictures" not in written and (pictures := segment.pictures()) is not None:
        yield "pictures", Stored({}, pictures.export("kept"))


def _restore_fields(stored: Stored) -> dict[str, Field]:
    return {key: Field.restore(stored.arrays, str(place)) for place, key in enumerate(stored.settings["keys"])}


def _names_of_format_1(catalog: Mapping[str, Array]) -> Array | None:
    return np.array(catalog["names"].tobytes().decode().split("\0"), object) if "names" in catalog else None


def _with_names(segment: Segment, names: Array) -> Segment:
    return replace(segment, fields=Lazy(lambda: {NAMES: Field.of([name or None for name in names[segment.ids]])}))


def _size(part: Stored) -> int:
    return sum(stored_bytes(name, array) for name, array in part.arrays.items())


def _each(work: Callable[[str], Any], names: list[str], threads: int) -> dict[str, Any]:
    results = dict.fromkeys(names)
    run_parts(lambda part: results.update({names[part.start]: work(names[part.start])}), len(names), 1, threads)
    return results
