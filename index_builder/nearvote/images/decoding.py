"""Many pictures -> one array, on all cores. Each thread holds one picture at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError, Picture
from nearvote.images.layout import channels_last
from nearvote.images.recipe import Recipe, Shapes, Size, recipe_for
from nearvote.runtime import run_parts, step, thread_count

Chunks: TypeAlias = Callable[[], Iterable[Sequence[Picture]]]
"""Yields a collection's pictures in order, as many at a time as are comfortable in memory. Called once or twice."""

_SAMPLE = 32
_MOST_NAMED = 10


@dataclass
class Decoded:
    """Decoded pictures, with what was seen on the way. The rows of `failures` hold nothing."""

    recipe: Recipe
    images: Array
    shapes: Shapes = field(default_factory=Shapes)
    failures: dict[int, InvalidInputError] = field(default_factory=dict)


def choose_recipe(pictures: Sequence[Picture], *, size: Size | None = None, grayscale: bool = False) -> Recipe:
    """The recipe for these pictures, from their headers. Unreadable ones are left for `decode` to name."""
    from nearvote.images.opening import opened, upright_shape

    shapes = Shapes()
    for picture in pictures:
        try:
            with opened(picture) as image:
                shapes[upright_shape(image)] += 1
        except InvalidInputError:
            continue
    return recipe_for(shapes, size, grayscale)


def decode(pictures: Sequence[Picture], recipe: Recipe, *, threads: int | None = None) -> Array:
    """Decode to uint8 (n, height, width) or (n, height, width, 3). The error names the unreadable pictures."""
    from nearvote.images.opening import name_of

    decoded = _decode_chunks([pictures], len(pictures), recipe, threads)
    if decoded.failures:
        raise unreadable({name_of(pictures[row]) or f"image {row}": why for row, why in decoded.failures.items()})
    return decoded.images


def decode_collection(
    chunks: Chunks,
    count: int,
    recipe: Recipe | None = None,
    *,
    size: Size | None = None,
    grayscale: bool = False,
    threads: int | None = None,
) -> Decoded:
    """Decode `count` pictures, by the recipe that `choose_recipe` would give unless one is passed."""
    if recipe:
        return _decode_chunks(chunks(), count, recipe, threads)
    # Reading every header first would cost as much as decoding small pictures does. So a sample
    # proposes the recipe, and the rare collection that proves it wrong is decoded again.
    first = next(iter(chunks()))
    guess = choose_recipe(first[:: len(first) // _SAMPLE + 1], size=size, grayscale=grayscale)
    decoded = _decode_chunks(chunks(), count, guess, threads)
    recipe = recipe_for(decoded.shapes, size, grayscale)
    return decoded if recipe == guess else _decode_chunks(chunks(), count, recipe, threads)


def unreadable(failures: Mapping[str, InvalidInputError]) -> InvalidInputError:
    """One error that names the first few failures and their causes."""
    named = [f"{name}: {why}" for name, why in list(failures.items())[:_MOST_NAMED]]
    if len(failures) > _MOST_NAMED:
        named.append(f"and {len(failures) - _MOST_NAMED:,} more")
    kind = LimitError if all(isinstance(why, LimitError) for why in failures.values()) else InvalidInputError
    return kind(f"Can't read {f'{len(failures):,} images: ' if len(failures) > 1 else ''}{'; '.join(named)}.")


def conform(images: Array, recipe: Recipe, *, threads: int | None = None) -> Array:
    """Resize and convert 8-bit images exactly as `decode` does lossless files of them."""
    images = channels_last(images)
    if images.shape[1:] == recipe.shape:
        return images
    if images.ndim == 2 or images.dtype != np.uint8:
        raise InvalidInputError(
            f"Only 8-bit images can be made {recipe}; these are {images.dtype} of shape {images.shape}."
        )
    from PIL import Image

    from nearvote.images.conversion import convert

    result = _allocate(len(images), recipe)

    def work(part: slice) -> None:
        for row in range(part.start, part.stop):
            result[row] = convert(Image.fromarray(images[row]), recipe)

    _in_parts(work, len(images), threads)
    return result


def _decode_chunks(chunks: Iterable[Sequence[Picture]], count: int, recipe: Recipe, threads: int | None) -> Decoded:
    from nearvote.images.conversion import convert, decode_smaller
    from nearvote.images.opening import opened, upright_shape

    decoded = Decoded(recipe, _allocate(count, recipe))
    seen: list[tuple[int, int, int]] = []

    def work(part: slice) -> None:
        for row, picture in enumerate(pictures[part], start + part.start):
            try:
                with opened(picture) as image:
                    shape = upright_shape(image)
                    if image is not picture:
                        decode_smaller(image, recipe)
                    decoded.images[row] = convert(image, recipe)
                seen.append(shape)
            except InvalidInputError as error:
                decoded.failures[row] = type(error)(str(error))  # without the traceback, which holds the pixels
        advance(part.stop - part.start)

    start = 0
    with step("Decoding images", count) as advance:
        for pictures in chunks:
            _in_parts(work, len(pictures), threads)
            start += len(pictures)
    decoded.shapes.update(seen)
    decoded.failures = dict(sorted(decoded.failures.items()))
    return decoded


def _in_parts(work: Callable[[slice], None], count: int, threads: int | None) -> None:
    threads = thread_count(threads)
    run_parts(work, count, min(64, count // (16 * threads) + 1), threads)


def _allocate(count: int, recipe: Recipe) -> Array:
    try:
        return np.empty((count, *recipe.shape), np.uint8)
    except MemoryError as error:
        raise LimitError(f"{count:,} images of {recipe} don't fit in memory. Pass a smaller size.") from error
