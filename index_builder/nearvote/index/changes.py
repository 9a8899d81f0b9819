"""Removing, relabelling, renaming and setting. Each is checked against the latest snapshot, in its turn."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from nearvote.contract import Array, Filter, InvalidInputError
from nearvote.contract.labels import as_labels, as_references, as_renaming, check_same_type
from nearvote.index.adding import Addition
from nearvote.index.options import check_k, split_reject
from nearvote.index.references import check_classes, find, matching
from nearvote.index.rejection import rejection
from nearvote.index.state import State, defaults_of, state_of
from nearvote.store import Change, Plan, Snapshot

_NO_IDS = np.empty(0, np.int64)


def plan(method: str, arguments: Mapping[str, Any], seen: Snapshot, threads: int) -> Plan:
    """The plan for a call of the method of `Index` with that name, given the snapshot that it saw."""
    given = arguments.get
    match method:
        case "remove":
            return partial(remove, given("references"), Filter.of(given("classes"), given("where")))
        case "relabel":
            return partial(relabel, given("references"), given("labels"))
        case "rename":
            return partial(rename, arguments["mapping"])
        case "set":
            return partial(set_defaults, arguments, threads)
    told = given("images"), given("labels"), given("names"), given("attributes")
    addition = Addition.of(seen, *told, threads)

    def add(snapshot: Snapshot) -> Change | Array:
        is_same = snapshot.pipeline is seen.pipeline and (not addition.settings or snapshot.settings is seen.settings)
        return (addition if is_same else Addition.of(snapshot, *told, threads)).change(snapshot, threads)

    return add


def remove(references: Any, wanted: Filter | None, snapshot: Snapshot) -> Change | Array:
    """Remove references by id or name, or else those that pass a filter."""
    if (references is None) == (wanted is None):
        raise InvalidInputError("Give either the references to remove, or classes and where to choose them.")
    ids = matching(snapshot, wanted) if wanted else np.unique(find(snapshot, as_references(references))[0])
    return Change("remove", ids.tolist()) if len(ids) else ids


def relabel(references: Any, labels: Any, snapshot: Snapshot) -> Change | Array:
    """Give references one label, or each its own."""
    listed = as_references(references)
    labels = as_labels(labels, len(listed), "references")
    check_same_type(labels, snapshot.everything.classes)
    ids, places = find(snapshot, listed)
    distinct, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    chosen = labels[places[firsts]]
    if (twice := np.flatnonzero(chosen[inverse] != labels[places])).size:
        raise InvalidInputError(f"The reference with id {ids[twice[0]]} is given two different labels.")
    if (snapshot.everything.classes.take(snapshot.labels.positions(distinct)) == chosen).all():
        return distinct
    return Change("relabel", distinct.tolist(), chosen.tolist())


def rename(mapping: Mapping[Any, Any], snapshot: Snapshot) -> Change | Array:
    """Rename classes, all at once. Those that end with one name are merged."""
    names = as_renaming(mapping)
    check_classes(snapshot, names)
    if len(names) < len(classes := snapshot.everything.classes):  # all of them together may change their type
        check_same_type(as_labels(list(names.values()), len(names)), classes)
    pairs = [pair for pair in names.items() if pair[0] != pair[1]]
    return Change("rename", labels=pairs) if pairs else _NO_IDS


def set_defaults(given: Mapping[str, Any], threads: int, snapshot: Snapshot) -> Change | Array:
    """Change the stored defaults."""
    state, (changes, reject) = state_of(snapshot), split_reject(given)
    defaults = defaults_of(snapshot).overridden(changes, snapshot.geometry.space.metric, snapshot.kind)
    if "k" in changes and snapshot.count:
        check_k(defaults.k, snapshot.count)
    settings = State(defaults=defaults.as_options())
    if reject is not None:
        settings.update(rejection(snapshot, reject, threads))
    elif defaults == defaults_of(snapshot) and state.get("pending") is None:
        return _NO_IDS
    if (pending := state.get("pending")) is not None:  # the first add fills in whatever is still open
        kept = {
            name: value for name, value in pending.items() if reject is None or name not in ("reject", "max_distance")
        }
        chosen = {name: getattr(defaults, name) for name in changes}
        settings["pending"] = kept | chosen | ({"reject": reject} if reject else {})
    return Change("set", settings=settings)
