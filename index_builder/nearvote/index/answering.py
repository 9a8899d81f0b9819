"""The answers that one snapshot gives."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, Filter, IndexInfo, InvalidInputError, Neighbors, Votes, check_memory
from nearvote.index.confidence import calibration_of
from nearvote.index.options import Settings, check_k
from nearvote.index.state import defaults_of, keeps_pictures, state_of
from nearvote.search import Found
from nearvote.store import NAMES, Selection, Snapshot, stored_size
from nearvote.voting import votes_of

_MOST_REMEMBERED = 256
_SURELY_FITS = 1 << 20  # neighbours in one answer
_BYTES_A_NEIGHBOR = 48  # its id, distance, class, label and name, and a copy of the id
# A filter's first vote waits for its reach, so the sample is small.
_BEYOND = 10  # sampled references past it
_MOST_SAMPLED = 1000
_CHANGE = 0.05  # of the index or of the selection, after which it is measured again
_MOST_REACHES = 1 << 14


class Request(NamedTuple):
    """One request's settings, checked against a snapshot, and the references that it searches."""

    snapshot: Snapshot
    settings: Settings  # with no more than the selection's count for k
    among: Selection

    @staticmethod
    def of(snapshot: Snapshot, k: int | None, options: Mapping[str, Any]) -> "Request":
        """The defaults with a caller's overrides. Checking them takes as long as a search, so it is remembered."""
        if "classes" in options or "where" in options:
            options = dict(options)
            options["filter"] = Filter.of(options.pop("classes", None), options.pop("where", None))
        key = (k, type(k), *options.items())
        try:
            settings, among = snapshot.cache[key]
        except (KeyError, TypeError):  # an unhashable value goes on to be refused
            settings = defaults_of(snapshot).overridden(
                {"k": k, **options}, snapshot.geometry.space.metric, snapshot.kind
            )
            if k is not None and settings.filter is None and snapshot.count:
                check_k(settings.k, snapshot.count)
            _, settings, among = Request.checked(snapshot, settings)
            if len(snapshot.cache) >= _MOST_REMEMBERED:
                snapshot.cache.clear()
            snapshot.cache[key] = settings, among
        return _new(Request, (snapshot, settings, among))

    @staticmethod
    def checked(snapshot: Snapshot, settings: Settings) -> "Request":
        """A request with these settings, if there is any reference for it to find."""
        if not snapshot.count:
            raise InvalidInputError("The index is empty. Add references to it first.")
        among = snapshot.select(settings.filter)
        if not among.count:
            raise InvalidInputError(f"No reference matches {settings.filter}.")
        return Request(snapshot, settings if settings.k <= among.count else replace(settings, k=among.count), among)

    def find(self, features: Array, threads: int) -> Found:
        """The ids and distances of the neighbours of (n, d) features."""
        snapshot, settings, among = self
        if not 0 < (neighbors := len(features) * settings.k) <= _SURELY_FITS:
            if not neighbors:
                return Found(np.empty((0, settings.k), np.int64), np.empty((0, settings.k)))
            check_memory(neighbors * _BYTES_A_NEIGHBOR, f"{neighbors:,} neighbours", "Split the batch, or lower k.")
        return snapshot.search(features, settings.k, among, settings.recall, settings.nprobe, threads)

    def find_others(self, ids: Array, threads: int) -> Found:
        """The neighbours of stored references, each left out of its own result."""
        snapshot, settings, among = self
        if settings.k >= among.count:
            raise InvalidInputError(f"k is {settings.k:,}, and each reference has only {among.count - 1:,} others.")
        wider = self._replace(settings=replace(settings, k=settings.k + 1))
        return leave_out(wider.find(snapshot.features(ids), threads), ids)

    def positions(self, ids: Array) -> Array:
        """The positions of these references' classes among the selection's."""
        return self.among.positions.take(self.snapshot.labels.codes.values[ids])

    def describe(self, found: Found, positions: Array) -> Neighbors:
        """Add the neighbours' labels, names and attributes."""
        (snapshot, _, among), (ids, distances) = self, found
        shown = {key: snapshot.values(key).take(ids) for key in snapshot.fields} if snapshot.fields else {}
        names = shown.pop(NAMES, None) if shown else None
        return Neighbors(ids, distances, among.classes.take(positions), names, snapshot.version, shown)

    def search(self, features: Array, threads: int) -> Neighbors:
        """The neighbours of (n, d) features."""
        found = self.find(features, threads)
        return self.describe(found, self.positions(found.ids))

    def classify(self, features: Array, threads: int) -> Votes:
        """Their neighbours' vote."""
        found = self.find(features, threads)
        positions = self.positions(found.ids)
        return self.vote(self.describe(found, positions), positions, threads)

    def vote(self, neighbors: Neighbors, positions: Array, threads: int) -> Votes:
        """Label each query by its neighbours, whose classes are at `positions`."""
        snapshot, settings, among = self
        if settings.filter is not None and (distance := settings.max_distance) is not None:
            state = state_of(snapshot)
            if state["reject"] and distance == state["threshold"]:
                settings = replace(settings, max_distance=max(distance, self._reach(state["reject"], threads)))
        calibration = partial(calibration_of, snapshot, settings.filter, threads)
        return votes_of(neighbors, positions, among.classes, among.sizes, settings, calibration)

    def _reach(self, share: float, threads: int) -> float:
        """The distance that `share` of the selected references lie beyond from their nearest; 0 if too few can tell.

        A filter leaves fewer references, which lie farther from an ordinary image than `reject` has allowed for.
        """
        snapshot, settings, among = self
        remembered = snapshot.memo.setdefault("reach", {})
        key = settings.filter, share, int(math.log(among.count) / _CHANGE), int(snapshot.drift.references / _CHANGE)
        if (reach := remembered.get(key)) is None:
            ids, reach = among.ids(), 0.0
            ids = ids[among.sizes[self.positions(ids)] > 1]  # a lone one's nearest is of another class
            if len(ids) * share >= 1:
                count = min(len(ids), int(min(_BEYOND / share, _MOST_SAMPLED)))
                sample = np.sort(np.random.default_rng(0).choice(ids, count, replace=False))
                nearest = self._replace(settings=Settings(k=1)).find_others(sample, threads).distances
                reach = float(np.quantile(nearest, 1 - share, method="weibull"))
            if len(remembered) >= _MOST_REACHES:
                remembered.clear()
            remembered[key] = reach
        return float(reach)


_new = tuple.__new__  # in a third of the time of a named tuple's own constructor


def info_of(snapshot: Snapshot) -> IndexInfo:
    """The description that callers get."""
    pipeline, geometry, defaults = snapshot.pipeline, snapshot.geometry, defaults_of(snapshot)
    return IndexInfo(
        version=snapshot.version,
        count=snapshot.count,
        classes=tuple(snapshot.everything.classes.tolist()),
        class_sizes=tuple(snapshot.everything.sizes.tolist()),
        **pipeline.form._asdict(),
        choices=pipeline.choices,
        metric=geometry.space.metric,
        kind=snapshot.kind,
        normalize=geometry.normalize,
        features=pipeline.extractor.name,
        shards=max(1, sum(member.segment.is_shard for member in snapshot.members)),
        size_bytes=stored_size(snapshot),
        k=defaults.k,
        weights=defaults.weights,
        ties=defaults.ties,
        balance=defaults.balance,
        recall=defaults.recall,
        max_distance=defaults.max_distance,
        learned=geometry.learned is not None,
        effort=pipeline.extractor.settings().get("effort"),
        attributes=snapshot.attributes,
        keeps_pictures=keeps_pictures(snapshot),
        next_id=snapshot.next_id,
    )


def leave_out(found: Found, ids: Array) -> Found:
    """Drop one neighbour of each query: the reference with its id, or else the last."""
    k = found.ids.shape[1] - 1
    others = found.ids != ids[:, None]
    others[:, k] &= ~others.all(axis=1)  # duplicates with lower ids can crowd a reference out of its own result
    return Found(found.ids[others].reshape(-1, k), found.distances[others].reshape(-1, k))
