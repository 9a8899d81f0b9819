"""Fitting again what was fitted to the references, once they have drifted: the metric, `reject` and confidence."""

from dataclasses import replace

from nearvote.index import confidence
from nearvote.index.learning import fit_metric, learned_blocks
from nearvote.index.rejection import measure_threshold
from nearvote.index.state import State, metric_mark, state_of
from nearvote.runtime import step
from nearvote.search import Space
from nearvote.store import Snapshot, reshaped

_REFIT = 0.1  # the share of the references that may change before the metric is fitted again
# A class that the metric has not seen is at a disadvantage, so it soon leads to a new fit, and again as it grows.
_DOUBLING = 10  # so that 1% of the classes, being new or twice their size, weigh as much as 10% of the references
_REMEASURE = 0.05  # the same, for the threshold of `reject`


class IndexUpkeep:
    """See `store.Upkeep`."""

    def is_stale(self, snapshot: Snapshot) -> bool:
        return _is_metric_stale(snapshot) or _is_threshold_stale(snapshot)

    def renewed(self, snapshot: Snapshot, threads: int) -> Snapshot:
        changes = State()
        if is_refitted := _is_metric_stale(snapshot):
            labelled, old = confidence.labelled_of(snapshot), snapshot.geometry
            with step("Learning the metric again"):
                metric = fit_metric(labelled, labelled.ids)
                blocks = learned_blocks(metric, labelled, labelled.ids, threads)
                geometry = replace(old, learned=metric, space=Space.fit(blocks, old.space.metric, old.normalize))
            snapshot = confidence.without_evidence(reshaped(snapshot, geometry, threads))
            changes["learned_at"] = snapshot.drift
        if (share := state_of(snapshot)["reject"]) and (is_refitted or _is_threshold_stale(snapshot)):
            changes["threshold_at"] = snapshot.drift.references
            changes["threshold_under"] = metric_mark(state_of(snapshot) | changes)
            if (threshold := measure_threshold(snapshot, share, threads)) is not None:
                changes["threshold"] = threshold
        return replace(snapshot, settings={**snapshot.settings, **changes})

    def is_incomplete(self, snapshot: Snapshot) -> bool:
        return confidence.lacks_evidence(snapshot)

    def completed(self, snapshot: Snapshot, threads: int) -> Snapshot:
        return confidence.with_evidence(snapshot, threads)


UPKEEP = IndexUpkeep()


def _is_metric_stale(snapshot: Snapshot) -> bool:
    state = state_of(snapshot)
    if not state.get("learn") or not snapshot.count:
        return False
    # A first fit needs classes to part, and one whose spread can be seen. Any later one beats that of classes now gone.
    if not snapshot.geometry.learned:
        return snapshot.count > len(snapshot.labels.sizes) > 1
    (references, classes), (then_references, then_classes) = snapshot.drift, state["learned_at"]
    return references - then_references + _DOUBLING * (classes - then_classes) >= _REFIT


def _is_threshold_stale(snapshot: Snapshot) -> bool:
    state = state_of(snapshot)
    if not state["reject"]:
        return False
    is_of_another_metric = state.get("threshold_under", 0) != metric_mark(state)  # set during a refit
    return is_of_another_metric or snapshot.drift.references - state.get("threshold_at", 0) > _REMEASURE
