"""What an index keeps among its snapshot's `settings`. Format 1 has only the first three."""

from dataclasses import replace
from typing import Any, TypedDict, cast

from nearvote.index.options import Settings
from nearvote.store import Snapshot


class State(TypedDict, total=False):
    """All of it is JSON. A change may replace some of the keys."""

    defaults: dict[str, Any]  # the fields of `Settings`
    reject: float  # the share that `threshold` marks as unknown; 0 is off
    threshold: float | None  # takes the place of `max_distance` while `reject` is on
    threshold_at: float  # the drift of the references when it was measured
    threshold_under: float  # the `metric_mark` then
    learn: bool  # whether a metric is to be learned, once there are references to learn it from
    learned_at: tuple[float, float]  # the drift when that last happened
    keep_pictures: bool
    built: int  # the ids below this came with the build
    pending: dict[str, Any] | None  # the build options of an index that was made empty, until its first add


def state_of(snapshot: Snapshot) -> State:
    """The snapshot's settings."""
    return cast(State, snapshot.settings)


def metric_mark(state: State) -> float:
    """Tells one fit of the learned metric from the next."""
    return state.get("learned_at", (0, 0))[0]


def defaults_of(snapshot: Snapshot) -> Settings:
    """How a request without overrides searches and votes."""
    state = state_of(snapshot)
    defaults = Settings(**state["defaults"])
    return replace(defaults, max_distance=state["threshold"]) if state["reject"] else defaults


def keeps_pictures(snapshot: Snapshot) -> bool:
    """Whether every reference has its picture."""
    return state_of(snapshot).get("keep_pictures", False)
