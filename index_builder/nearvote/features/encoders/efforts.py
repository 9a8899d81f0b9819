"""An encoder's points between accuracy and time."""

from dataclasses import dataclass

from nearvote.contract import InvalidInputError

DEFAULT_ENCODER, _LARGER_ENCODER = "facebook/dinov2-small", "facebook/dinov2-base"

COMMITS = {
    DEFAULT_ENCODER: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    _LARGER_ENCODER: "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}
"""The revisions that the efforts were chosen with. Being fixed, they load from the cache without asking the Hub."""


@dataclass(frozen=True)
class Method:
    """How a model is used. An index stores these numbers, so that retuning an effort changes no index."""

    zoom: float = 1.0  # of the side that the model was published for
    int8: bool = False
    patches: float = 0.0  # the length of the mean patch token, beside a class token of length 1
    colour: float = 0.0  # the length of the colour histogram


# Chosen on validation photos of groceries, rubbish and monkeys. A smaller input is the best way to fewer tokens:
# merging or dropping them within DINOv2 loses more accuracy for the same time.
_DINOV2 = {
    "fast": Method(zoom=9 / 16, int8=True, patches=0.5, colour=0.5),
    "balanced": Method(zoom=15 / 16, int8=True, patches=0.5, colour=0.5),
    "best": Method(int8=True, patches=0.5, colour=0.5),
    "plain": Method(),
}
_OTHERS = {"balanced": Method(colour=0.5), "plain": Method()}


def default_encoder(effort: str | None) -> str:
    """The model that photographs get when none is named."""
    return _LARGER_ENCODER if effort == "best" else DEFAULT_ENCODER


def check_effort(effort: object) -> None:
    """Refuse an unknown effort."""
    if effort not in list(_DINOV2):
        raise InvalidInputError(f"effort must be one of {', '.join(map(repr, _DINOV2))}, not {effort!r}.")


def method_for(effort: str, name: str, is_dinov2: bool) -> Method:
    """What an effort means for a model."""
    methods = _DINOV2 if is_dinov2 else _OTHERS
    if effort not in methods:
        raise InvalidInputError(f"effort={effort!r} is for DINOv2 models. {name!r} takes 'balanced' or 'plain'.")
    return methods[effort]
