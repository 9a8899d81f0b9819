"""Work on an index's folder that needs no open index."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from nearvote import store
from nearvote.contract import Array, ConflictError, IndexInfo, InvalidInputError, NearvoteError, Picture
from nearvote.features import default_encoder
from nearvote.images import Pictures
from nearvote.index.answering import info_of
from nearvote.index.building import build_snapshot, plan_build
from nearvote.index.options import BuildOptions, given
from nearvote.index.state import defaults_of, keeps_pictures, state_of
from nearvote.index.upkeep import UPKEEP
from nearvote.runtime import thread_count
from nearvote.store import NAMES, FolderStore, Loader, Location, Snapshot, as_folder

_CHUNK = 64  # kept pictures in memory at a time

_log = logging.getLogger("nearvote")


def stored_info(path: Location) -> IndexInfo:
    """Describe a stored index, without reading its references."""
    return info_of(_glance(path))


def check_destination(path: Location, force: bool = False) -> None:
    """Refuse a path that can't be a folder and, without `force`, one that holds an index. Say what would be lost."""
    store.check_destination(path, force=True)
    if not (as_folder(path) / store.MANIFEST).exists():
        return
    loss, added = "", 0
    with suppress(NearvoteError):
        old = _glance(path)
        built = state_of(old).get("built")  # format 1 does not tell
        added = old.count if built is None else int((old.everything.ids() >= built).sum())
        loss = f" of {old.count:,} references" + (
            f", {added:,} of them added since its build" if built is not None and added else ""
        )
    if not force:
        raise ConflictError(f"{path} already holds an index{loss}. Pass force (--force) to replace it.")
    if added:
        _log.warning("Replacing %s, an index%s. Those that the new data lacks are gone.", path, loss)


def rebuild(path: Location, *, threads: int | None = None, **options: Unpack[BuildOptions]) -> IndexInfo:
    """Build a stored index again from its kept pictures. The ids, labels, names and attributes stay.

    It keeps its features unless `features` or `effort` is given, and whatever else does not depend on them. An
    `effort` alone keeps a model that was chosen by name.
    """
    folder, threads = as_folder(path), thread_count(threads)
    store.stored_version(folder)  # a wrong path must not gain a folder and a lock file
    with store.writing(folder):
        old = _glance(folder)
        if not keeps_pictures(old):
            raise InvalidInputError(f"{folder} keeps no pictures. Build it from its data with --keep-pictures.")
        if not old.count:
            raise InvalidInputError(f"{folder} is empty. Build it again with --empty.")
        ids = old.everything.ids()
        names = old.values(NAMES)[ids] if NAMES in old.fields else None
        labels = old.everything.classes.take(old.labels.positions(ids))
        attributes = {name: old.values(name)[ids] for name in old.attributes}
        asked = given(options, list(BuildOptions.__annotations__))
        inherited = _inherited(old, asked)
        plan = plan_build(_pictures(old, ids), labels, names, attributes, inherited | asked)
        new = build_snapshot(plan._replace(catalog=plan.catalog._replace(ids=ids, next_id=old.next_id)), threads)
        learns = state_of(old if "learn" in inherited else new).get("learn", False)  # it may still be too small to
        new = replace(
            UPKEEP.completed(new, threads),
            pipeline=replace(new.pipeline, choices=old.pipeline.choices),
            settings={**new.settings, "built": state_of(old)["built"], "learn": learns},
            receipts=old.receipts,
        )
        store.save(new, folder, threads, force=False, expected=old.version)
    return info_of(new)


def _glance(path: Location) -> Snapshot:
    return FolderStore(Loader(as_folder(path), 1, "lazy"), UPKEEP).snapshot


def _pictures(snapshot: Snapshot, ids: Array) -> Pictures:
    def chunk(rows: Array) -> Sequence[Picture]:
        return [snapshot.picture(reference) or b"" for reference in ids[rows].tolist()]

    def fetch(rows: Array) -> Any:
        return lambda: (chunk(rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK))

    return Pictures(fetch, np.arange(len(ids)), lambda row: f"the picture of id {ids[row]}")


def _inherited(old: Snapshot, asked: dict[str, Any]) -> dict[str, Any]:
    info, defaults, geometry = info_of(old), defaults_of(old), old.geometry
    options: dict[str, Any] = {
        "keep_pictures": True,
        "ties": defaults.ties,
        "balance": defaults.balance,
        "shards": min(info.shards, info.count),
    }
    if "max_distance" not in asked:
        options["reject"] = state_of(old)["reject"] or None
    if "kind" not in asked:
        options |= {
            "kind": geometry.kind,
            "nlist": geometry.nlist and min(geometry.nlist, info.count),
            "recall": defaults.recall,
        }
    features = old.pipeline.extractor.settings()
    name = features.get("folder") or info.features
    if info.effort is not None and name != default_encoder(info.effort):
        options["features"] = name  # a model that the user chose stays at any effort
    if not asked.keys() & {"features", "effort"}:
        options |= {"features": name, "effort": info.effort, "deskew": features.get("deskew")}
        if info.effort is None:  # an encoder chooses its own size
            options |= {"size": info.shape[:2], "grayscale": len(info.shape) == 2}
        if not asked.keys() & {"metric", "learn", "normalize"}:
            options |= {
                "metric": info.metric,
                "normalize": info.normalize,
                "learn": info.learned,
                "weights": defaults.weights,
                "k": defaults.k if defaults.k <= info.count else None,  # the features' own k shrinks to fit
            }
            if "reject" not in asked and not options.get("reject"):
                options["max_distance"] = defaults.max_distance
    return options
