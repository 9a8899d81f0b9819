"""Whether an array is one query or a batch. The index, the server and the client all ask here."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.results import Array

Shape: TypeAlias = tuple[int, ...]

_CHANNELS = (1, 3, 4)


class Form(NamedTuple):
    """The queries that an index takes. The fields are `IndexInfo`'s."""

    shape: Shape
    given_shape: Shape
    columns: tuple[str, ...] = ()
    resizes: bool = False

    @classmethod
    def of(cls, info: Any) -> Self:
        """The form of the index that an `IndexInfo`, or its message, describes."""
        return cls(tuple(info.shape), tuple(info.given_shape), tuple(info.columns), info.resizes)


def as_rows(array: Array, form: Form) -> Array:
    """View one query or a batch as (n, d), (n, height, width) or (n, height, width, channels)."""
    takes_frames = form.resizes and array.dtype.char in "BH"
    shape, is_planar = _arrangement(array.shape, form.shape, form.given_shape, takes_frames)
    return array.reshape(shape).transpose(0, 2, 3, 1) if is_planar else array.reshape(shape)


@lru_cache(maxsize=256)
def _arrangement(got: Shape, shape: Shape, given_shape: Shape, takes_frames: bool) -> tuple[Shape, bool]:
    """The batch's shape, and whether its channels come first. The plainest reading wins."""
    if got == (0,):
        return (0, *shape), False
    readings: list[tuple[Shape, Shape, bool]] = []  # of one query: as it comes, as it is viewed, and whether planar
    for own in (shape, given_shape):
        readings.append((own, own, False))
        if len(own) == 2:
            readings += [((*own, 1), own, False), ((1, *own), own, False)]
        elif len(own) == 3:
            planar = (own[2], *own[:2])
            if planar == own == got[-3:]:
                raise _ambiguous(got)
            readings.append((planar, planar, True))
    # Flattened colour images have two orders in common use, so only grey ones may come flat.
    readings += [((math.prod(own),), own, False) for own in (shape, given_shape) if len(own) == 2]
    for written, viewed, is_planar in readings:
        if written in (got, got[1:]):
            return (1 if got == written else got[0], *viewed), is_planar

    is_flat_colour = len(shape) == 3 and len(got) <= 2 and got[-1:] == (math.prod(shape),)
    if takes_frames and not is_flat_colour and 0 not in got and (frames := _frames(got)):
        return frames
    batch = f"(n, {', '.join(map(str, shape))})"
    if len(shape) == 1:
        raise InvalidInputError(f"The index holds vectors, and takes the shape {shape} or {batch}; got {got}.")
    if is_flat_colour:
        remedy = "Reshape them: flattened colour images could be in either of two orders."
    else:
        remedy = "Arrays are not resized, but for 8-bit frames where the index was built from pictures."
    raise InvalidInputError(f"The index takes images of shape {shape} or {batch}; got {got}. {remedy}")


def _frames(got: Shape) -> tuple[Shape, bool] | None:
    """The arrangement of images of any size."""
    if len(got) == 2:
        return (1, *got), False
    if len(got) not in (3, 4):
        return None
    count, sides = (1, got) if len(got) == 3 else (got[0], got[1:])
    first, last = sides[0] in _CHANNELS, sides[2] in _CHANNELS
    if first and last:
        raise _ambiguous(got)
    if last:
        return (count, *(sides[:2] if sides[2] == 1 else sides)), False
    if len(got) == 4:
        return (((count, *sides[1:]), False) if sides[0] == 1 else (got, True)) if first else None
    if sides[0] == 3:
        raise InvalidInputError(
            f"The shape {got} could be one colour image or three grey ones. "
            f"Give it as {(1, *got)} for one, or as {(*got, 1)} for three."
        )
    return got, False


def _ambiguous(got: Shape) -> InvalidInputError:
    return InvalidInputError(f"The shape {got} is ambiguous: its channels could be first or last.")
