"""Which segments to merge, and merging them. A merge leaves every answer as it was.

Each segment costs a search a little, and each merge costs its size. So the tail is merged once scanning it would show,
and a segment takes in the smaller ones once they come to a share of it. Sizes then fall off geometrically, and a
reference is merged a logarithmic number of times.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from nearvote.contract import Array
from nearvote.search import References, Searcher, build_searcher
from nearvote.store.columns import Blobs, Field, gather
from nearvote.store.geometry import Geometry
from nearvote.store.members import Member
from nearvote.store.segment import Segment, Tail
from nearvote.store.snapshot import Snapshot

# Scanning a tail of this size adds a tenth to a lone search of an index of that size. The search's time grows about as
# the square root of the index, and so may the tail.
_TAIL_BYTES, _AT_INDEX_BYTES = 1 << 15, 1 << 25
_TAIL_ROWS = 8  # of any size
_RATIO = 6  # of a segment's references to those of all the smaller ones, below which it takes them in
_LEAST_BYTES = 1 << 23  # a smaller segment always takes them in
_MOST_DEAD = 0.2  # the share of tombstones at which a segment is rewritten
_CALIBRATED = 1 << 14  # references; a small segment of fewer is searched exactly, at any recall

Merge = Sequence[Member]


def tail_fullness(snapshot: Snapshot) -> float:
    """From 1 up, a tail should be merged."""
    tails = [member for member in snapshot.members if isinstance(member.segment, Tail)]
    if not tails:
        return 0
    room = _TAIL_BYTES * math.sqrt(max(1, _bytes(snapshot.members[0], snapshot) / _AT_INDEX_BYTES))
    return max(min(_bytes(tail, snapshot) / room, len(tail.segment) / _TAIL_ROWS) for tail in tails)


def has_worn_segment(snapshot: Snapshot) -> bool:
    """Whether a segment has too many tombstones."""
    return any(_is_worn(member) and not isinstance(member.segment, Tail) for member in snapshot.members)


def plan(snapshot: Snapshot, *, stored: bool, fully: bool = False) -> list[Merge]:
    """Merges that leave no tail and, if done `fully`, no tombstone. Large `stored` segments may be left out."""
    merges: list[Merge] = []
    eligible = sorted((member for member in snapshot.members if _may_merge(member, snapshot, stored)), key=_family)
    for _, family in groupby(eligible, _family):
        members = sorted(family, key=lambda member: (isinstance(member.segment, Tail), -member.count))
        shards = [member for member in members if member.segment.is_shard]
        chain = shards[-1:] + [member for member in members if not member.segment.is_shard]
        start = next((at for at in range(len(chain)) if fully or _takes_in(chain[at:], snapshot)), len(chain))
        alone = [member for member in members if member not in chain[start:]]
        merges += [[member] for member in alone if _is_worn(member) or (fully and member.alive is not None)]
        if len(merge := chain[start:]) > 1 or any(isinstance(one.segment, Tail) or one.alive for one in merge):
            merges.append(merge)
    return merges


def compacted(snapshot: Snapshot, merges: Sequence[Merge], threads: int) -> Snapshot:
    """The same version, after these merges."""
    members = list(snapshot.members)
    for merge in merges:
        shard = next((member.segment for member in members if member.segment.is_shard), None)
        members = [member for member in members if member not in merge]
        if any(member.count for member in merge):
            references = References.merged([(member.segment.engine().references, member.alive) for member in merge])
            engine, trained = _searcher(references, merge[0], shard, snapshot.geometry, threads)
            members.append(Member(_joined(merge, engine, trained)))
    return replace(snapshot, members=in_order(members))


def reshaped(snapshot: Snapshot, geometry: Geometry, threads: int) -> Snapshot:
    """The same references under another learned metric, with every segment built anew from its features."""
    shards = sorted((member for member in snapshot.members if member.segment.is_shard), key=lambda one: one.count)
    merges = [[*shards[:1], *(one for one in snapshot.members if one not in shards)], *([one] for one in shards[1:])]
    members = []
    for merge in merges:
        if len(ids := np.sort(np.concatenate([member.segment.ids[member.rows] for member in merge]))):
            features = snapshot.features(ids)
            engine = geometry.train(References.of(geometry.vectors(features, threads), ids, geometry.space), threads)
            members.append(Member(_joined(merge, engine, int(ids[-1]), features)))
    return replace(snapshot, geometry=geometry, members=in_order(members))


def in_order(members: Sequence[Member]) -> tuple[Member, ...]:
    """The largest first, since it gives the bound that spares the others most."""
    return tuple(sorted(members, key=lambda one: (not one.segment.is_shard, isinstance(one.segment, Tail), -one.count)))


def _family(member: Member) -> int:
    """Segments of different types stay apart, or one fractional image would widen all the 8-bit ones."""
    return member.segment.dtype.itemsize


def _may_merge(member: Member, snapshot: Snapshot, stored: bool) -> bool:
    return stored or member.segment.record is None or _is_cheap(member, snapshot)


def _is_cheap(member: Member, snapshot: Snapshot) -> bool:
    return _bytes(member, snapshot) < _LEAST_BYTES and not member.segment.is_shard


def _is_worn(member: Member) -> bool:
    return member.count < (1 - _MOST_DEAD) * len(member.segment)


def _bytes(member: Member, snapshot: Snapshot) -> int:
    return len(member.segment) * snapshot.geometry.space.width * member.segment.dtype.itemsize


def _takes_in(chain: Merge, snapshot: Snapshot) -> bool:
    first, smaller = chain[0], sum(member.count for member in chain[1:])
    is_outweighed = _is_cheap(first, snapshot) or _RATIO * smaller >= first.count
    return isinstance(first.segment, Tail) or (len(chain) > 1 and is_outweighed)


def _searcher(
    references: References, first: Member, shard: Segment | None, geometry: Geometry, threads: int
) -> tuple[Searcher, int | None]:
    """The merged segment's searcher, and its `trained`.

    A shard is trained again once most of it is new. So is one that has lost references, or a removed outlier would
    stay on disk as the centre of its cell.
    """
    ids, space, largest = references.ids, geometry.space, first.segment
    if shard is None or (largest.trained is not None and (first.alive or ids[len(ids) // 2] > largest.trained)):
        return geometry.train(references, threads), int(ids[-1])
    if largest.is_shard:
        return build_searcher(references, space, like=largest.engine(), threads=threads), largest.trained
    like = (shard if shard.kind == "sieve" and not shard.remote else largest).engine()
    return build_searcher(references, space, like=like, calibrate=len(ids) >= _CALIBRATED, threads=threads), None


def _joined(merge: Merge, engine: Searcher, trained: int | None, unlearned: Array | None = None) -> Segment:
    segments = [member.segment for member in merge]
    owners, rows = np.empty(len(engine), np.intp), np.empty(len(engine), np.intp)
    for owner, member in enumerate(merge):
        live = member.rows
        places = engine.ids.searchsorted(member.segment.ids[live])
        owners[places], rows[places] = owner, live

    def held(key: str) -> Iterator[Field]:
        return (segment.fields().get(key) or Field.absent(len(segment)) for segment in segments)

    keys = sorted({key for segment in segments for key in segment.fields()})
    features = [part for segment in segments if unlearned is None and (part := segment.unlearned()) is not None]
    pictures = [kept for segment in segments if (kept := segment.pictures()) is not None]
    return Segment.of(
        engine,
        {key: Field.gathered(list(held(key)), owners, rows) for key in keys},
        gather(features, owners, rows) if features else unlearned,
        Blobs.gathered(pictures, owners, rows) if pictures else None,
        trained=trained,
    )
