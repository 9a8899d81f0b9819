"""What an index knows of how often its vote is right."""

import logging
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from nearvote.contract import Array, Filter, NearvoteError
from nearvote.datasets import Dataset
from nearvote.features.pipeline import Pipeline
from nearvote.index.learning import refitting
from nearvote.index.options import Options
from nearvote.runtime import step
from nearvote.search import Found, Stored
from nearvote.store import Drift, Snapshot
from nearvote.voting import SAMPLE, Calibration, Evidence, Holdout, Labelled, gather_evidence

# Shares of the references, or of the classes, that may change.
_RECALIBRATE = 0.02  # before the evidence's labels are looked up again
_RENEW = 0.2  # before a compaction gathers new evidence
_TOO_OLD = 0.4  # before a caller has to wait for that

_EVIDENCE, _EARLIER, _GROUPS = "evidence", "earlier evidence", "groups"
_MOST_REMEMBERED = 64

_log = logging.getLogger("nearvote")


class _Gathered(NamedTuple):
    evidence: Evidence
    at: Drift
    next_id: int
    calibrations: dict[object, Calibration]


def evidence_of(snapshot: Snapshot, threads: int) -> Evidence:
    """The evidence, which is gathered when it is first needed, and then handed on to later snapshots."""
    return _gathered(snapshot, threads, _TOO_OLD).evidence


def calibration_of(snapshot: Snapshot, wanted: Filter | None, threads: int) -> Calibration:
    """What turns votes into chances, among the references that pass a filter."""
    evidence, _, _, calibrations = _gathered(snapshot, threads, _TOO_OLD)
    key = wanted, int(snapshot.drift.references / _RECALIBRATE)
    if (calibration := calibrations.get(key)) is None:
        among, wider = snapshot.select(wanted), None if wanted is None else calibration_of(snapshot, None, threads)
        if len(calibrations) >= _MOST_REMEMBERED:
            calibrations.clear()
        calibration = calibrations[key] = Calibration(evidence, snapshot.positions(among), among.sizes, wider)
    return calibration


def labelled_of(snapshot: Snapshot, holdout: Holdout | None = None) -> Labelled:
    """The references, for learning from or validating on. One added since the build is a group of its own."""
    ids, groups = snapshot.everything.ids(), None
    if _GROUPS in snapshot.parts:
        named = snapshot.parts[_GROUPS].arrays["groups"]
        groups = np.where(ids < len(named), named.take(ids, mode="clip"), ids)
    return Labelled(ids, snapshot.labels.positions(ids), snapshot.features, groups, holdout)


def with_findings(
    snapshot: Snapshot, groups: Array | None, evidence: Evidence | None, holdout: Holdout | None, threads: int
) -> Snapshot:
    """A new index with what its build knows. A holdout is searched now, since the index does not keep it."""
    if groups is not None:
        snapshot = replace(snapshot, parts={_GROUPS: Stored({}, {"groups": groups})})
    if evidence is None and holdout is not None:
        evidence = _gather(snapshot, threads, holdout)
    if evidence is not None:
        snapshot.memo[_EVIDENCE] = _Gathered(evidence, snapshot.drift, snapshot.next_id, {})
        return with_evidence(snapshot, threads)
    return snapshot


def lacks_evidence(snapshot: Snapshot) -> bool:
    """Whether the evidence among its parts is missing or due for renewal."""
    stored = snapshot.parts.get(_EVIDENCE)
    return snapshot.count > 0 and (stored is None or _age(snapshot, stored.settings["at"]) > _RENEW)


def with_evidence(snapshot: Snapshot, threads: int) -> Snapshot:
    """The snapshot with fresh enough evidence among its parts."""
    if not lacks_evidence(snapshot):
        return snapshot
    gathered = _gathered(snapshot, threads, _RENEW)
    settings, arrays = gathered.evidence.export()
    stored = Stored({**settings, "at": gathered.at, "next_id": gathered.next_id}, arrays)
    return replace(snapshot, parts={**snapshot.parts, _EVIDENCE: stored})


def without_evidence(snapshot: Snapshot) -> Snapshot:
    """For a snapshot whose distances have changed."""
    return replace(snapshot, parts={name: part for name, part in snapshot.parts.items() if name != _EVIDENCE}, memo={})


def _gathered(snapshot: Snapshot, threads: int, most_age: float) -> _Gathered:
    def suits(gathered: _Gathered) -> bool:
        return gathered.next_id <= snapshot.next_id and _age(snapshot, gathered.at) <= most_age

    held: _Gathered | None = snapshot.memo.get(_EVIDENCE)
    if held and suits(held):
        return held
    if held and (older := snapshot.memo.get(_EARLIER)) and suits(older):  # for a call that began before the renewal
        return cast(_Gathered, older)
    stored = snapshot.parts.get(_EVIDENCE)
    found = stored and _Gathered(
        Evidence.restore(*stored), Drift(*stored.settings["at"]), stored.settings["next_id"], {}
    )
    if not (found and suits(found)):
        found = _Gathered(_gather(snapshot, threads), snapshot.drift, snapshot.next_id, {})
    is_latest = not held or found.next_id >= held.next_id
    snapshot.memo.update({_EVIDENCE: found, _EARLIER: held} if is_latest else {_EARLIER: found})
    return found


def _age(snapshot: Snapshot, at: Drift) -> float:
    return max(abs(snapshot.drift.references - at[0]), abs(snapshot.drift.classes - at[1]))


def _gather(snapshot: Snapshot, threads: int, holdout: Holdout | None = None) -> Evidence:
    labelled, geometry = labelled_of(snapshot, holdout), snapshot.geometry
    options = Options(geometry.space.metric, normalize=geometry.normalize)

    def search(features: Array, k: int) -> Found:
        return snapshot.search(features, k, snapshot.everything, threads=threads)

    with step("Calibrating confidence"):
        return gather_evidence(labelled, search, refitting(labelled, options, threads) if geometry.learned else None)


def holdout_of(
    validation: Dataset, pipeline: Pipeline, classes: Array, threads: int, most: int = SAMPLE
) -> Holdout | None:
    """The features and classes of so many of the images whose labels are among `classes`."""
    places = {str(label): position for position, label in enumerate(classes.tolist())}
    positions = np.array([places.get(str(label), -1) for label in validation.labels.tolist()], np.intp)
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(positions >= 0))[:most])
    return Holdout(pipeline.vectors(validation[rows], threads), positions[rows]) if len(rows) else None


def own_holdout(dataset: Dataset | None, pipeline: Pipeline, classes: Array, threads: int) -> Holdout | None:
    """`holdout_of` the data set's `val` split. Nobody asked for that, so a fault in it only earns a warning."""
    try:
        return holdout_of(dataset.validation(), pipeline, classes, threads) if dataset and dataset.validation else None
    except NearvoteError as error:
        _log.warning("Going on without the val split: %s", error)
        return None
