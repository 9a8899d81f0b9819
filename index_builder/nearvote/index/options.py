"""An index's options: those that shape it at build time, and those that each request may override."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Self, get_args

import numpy as np

from nearvote.contract import DefaultOptions as DefaultOptions
from nearvote.contract import Effort, Filter, InvalidInputError, Kind, Metric, Normalize, Ties, Weights, whole_number


class BuildOptions(DefaultOptions, total=False):
    """What `Index.build` takes. None stands for the default."""

    metric: Metric | None
    kind: Kind | None
    normalize: Normalize | None
    features: str | None
    deskew: bool | None
    effort: Effort | None
    learn: bool | None
    size: int | tuple[int, int] | None
    grayscale: bool | None
    columns: Sequence[str] | None
    nlist: int | None
    shards: int | None
    keep_pictures: bool | None


@dataclass(frozen=True, slots=True)
class Settings:
    """How one request searches and votes. Requests with equal settings can share a batch."""

    k: int = 5
    weights: Weights = "uniform"
    ties: Ties = "nearest"
    balance: bool = False
    recall: float = 1.0
    nprobe: int | None = None
    max_distance: float | None = None  # infinity is kept as None: every vote is known
    filter: Filter | None = None

    def __post_init__(self) -> None:
        _choice("weights", self.weights, Weights)
        _choice("ties", self.ties, Ties)
        _number("recall", self.recall, "above 0 and at most 1", math.ulp(0), 1)
        if self.max_distance is not None:
            _number("max_distance", self.max_distance, "from 0", 0, math.inf)
        # Plain Python values, so that numpy's scalars reach neither the manifest nor a kernel's signature.
        _assign(
            self,
            k=whole_number("k", self.k),
            balance=_flag("balance", self.balance),
            recall=float(self.recall),
            nprobe=None if self.nprobe is None else whole_number("nprobe", self.nprobe),
            max_distance=None if self.max_distance in (None, math.inf) else float(self.max_distance or 0),
        )

    def as_options(self) -> dict[str, Any]:
        """All but the filter, as a call takes them and as they are stored."""
        return {option.name: getattr(self, option.name) for option in fields(self) if option.name != "filter"}

    def overridden(self, changes: Mapping[str, Any], metric: Metric, kind: Kind) -> Self:
        """These settings with each of `changes` that is not None, checked against the index's metric and kind."""
        changes = given(changes, [option.name for option in fields(self)])
        settings = replace(self, **changes)
        if settings.weights == "softmax" and metric != "cosine":
            raise InvalidInputError(f"weights='softmax' needs the cosine metric, and this index uses {metric}.")
        if "nprobe" in changes and kind != "ivf":
            raise InvalidInputError(f"nprobe is for ivf indexes, and this one is {kind}. Use recall instead.")
        if "nprobe" in changes and "recall" in changes:
            raise InvalidInputError("Give either recall or nprobe: each decides how far the search goes.")
        return settings


@dataclass(frozen=True, slots=True)
class Options:
    """How an index is built."""

    metric: Metric = "l2"
    kind: Kind = "auto"
    normalize: Normalize = "center"
    features: str = "pixels"
    deskew: bool = False
    effort: Effort | None = None
    learn: bool | None = None  # None leaves it to the features and to validation
    size: int | tuple[int, int] | None = None
    grayscale: bool = False
    columns: tuple[str, ...] = ()
    nlist: int | None = None
    shards: int = 1
    keep_pictures: bool = False
    reject: float = 0.0
    defaults: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        _choice("metric", self.metric, Metric)
        _choice("kind", self.kind, Kind)
        _choice("normalize", self.normalize, Normalize)
        if self.effort is not None:
            _choice("effort", self.effort, Effort)
        if self.nlist is not None and self.kind != "ivf":
            raise InvalidInputError(f"nlist is for kind='ivf', not {self.kind!r}.")
        _assign(
            self,
            deskew=_flag("deskew", self.deskew),
            learn=None if self.learn is None else _flag("learn", self.learn),
            grayscale=_flag("grayscale", self.grayscale),
            columns=_texts("columns", self.columns),
            nlist=None if self.nlist is None else whole_number("nlist", self.nlist),
            keep_pictures=_flag("keep_pictures", self.keep_pictures),
            shards=whole_number("shards", self.shards),
        )

    @classmethod
    def parse(cls, options: Mapping[str, Any], suggested: Mapping[str, Any]) -> Self:
        """Fill in what the user left out: first with what the features suggest, then with the general defaults."""
        chosen = given(options, list(BuildOptions.__annotations__))
        metric = chosen.get("metric", suggested.get("metric", "l2"))
        if metric != "cosine" and suggested.get("weights") == "softmax":
            suggested = {**suggested, "weights": "uniform"}
        implied = {
            "normalize": "none" if metric == "cosine" else "center",
            "recall": 0.99 if chosen.get("kind") == "ivf" else 1.0,
        }
        chosen = {**implied, **suggested, **chosen}
        changes, reject = split_reject({name: chosen.pop(name, None) for name in DefaultOptions.__annotations__})
        shaping = cls(**chosen)
        return replace(shaping, reject=reject or 0.0, defaults=Settings().overridden(changes, metric, shaping.kind))


def given(options: Mapping[str, Any], accepted: list[str]) -> dict[str, Any]:
    """The options that are not None. A name outside `accepted` is an error."""
    if unknown := options.keys() - accepted:
        raise InvalidInputError(f"There is no option {min(unknown)!r} here. The options are {', '.join(accepted)}.")
    return {name: value for name, value in options.items() if value is not None}


def split_reject(defaults: Mapping[str, Any]) -> tuple[dict[str, Any], float | None]:
    """Part new defaults into those of `Settings` and the share to reject, where 0 is off and None is no change."""
    changes = given(defaults, list(DefaultOptions.__annotations__))
    if "reject" not in changes:
        return changes, 0.0 if "max_distance" in changes else None
    if "max_distance" in changes:
        raise InvalidInputError("Give either reject or max_distance: reject sets max_distance.")
    reject = changes.pop("reject")
    _number("reject", reject, "from 0 and below 1, such as 0.05", 0, math.nextafter(1, 0))
    return {**changes, "max_distance": math.inf}, float(reject)


def check_k(k: int, count: int) -> None:
    """Refuse a k that the index can't fill."""
    if k > count:
        raise InvalidInputError(f"k is {k:,}, and the index holds only {count:,} references. Give a smaller k.")


def _assign(options: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(options, name, value)


def _choice(name: str, value: object, literal: object) -> None:
    if not isinstance(value, str) or value not in get_args(literal):
        raise InvalidInputError(f"{name} must be one of {', '.join(get_args(literal))}, not {value!r}.")


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidInputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _texts(name: str, values: Any) -> tuple[str, ...]:
    if np.ndim(values) != 1 or not all(isinstance(value, str) for value in values):
        raise InvalidInputError(f"{name} must be a list of strings, not {values!r:.60}.")
    return tuple(map(str, values))


def _number(name: str, value: object, accepted: str, low: float, high: float) -> None:
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high:
            return
    raise InvalidInputError(f"{name} must be a number {accepted}, not {value!r:.60}.")
