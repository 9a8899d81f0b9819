"""Many pictures -> one array, on all cores. Each thread holds one picture at full size at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from threading import Lock
from typing import NamedTuple, TypeAlias

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError, Picture
from nearvote.images.layout import channels_last
from nearvote.images.recipe import Recipe, Shape, Size, recipe_for
from nearvote.runtime import run_parts, step, thread_count

Chunks: TypeAlias = Callable[[], Iterable[Sequence[Picture]]]
"""Yields a collection's pictures in order, as many at a time as are comfortable in memory. Called once or twice."""

_SAMPLE = 16
_TINY_PIXELS = 64 * 64
_MOST_NAMED = 10


class Decoded(NamedTuple):
    """Decoded pictures, with how many came in each shape. The rows in `failures` hold no picture."""

    recipe: Recipe
    images: Array
    shapes: Counter[Shape]
    failures: dict[int, InvalidInputError]


def count_pixels(picture: Picture) -> int:
    """The pixels that a picture holds, from its header alone."""
    from nearvote.images.opening import opened

    try:
        with opened(picture) as image:
            return image.width * image.height
    except InvalidInputError as error:
        raise unreadable({_name(picture, "an image"): error}) from error


def choose_recipe(
    pictures: Sequence[Picture], *, size: Size | None = None, grayscale: bool = False, default_size: Size | None = None
) -> Recipe:
    """The recipe for these pictures, from their headers. Unreadable ones are left for `decode` to name."""
    from nearvote.images.opening import opened, shape_of

    shapes: Counter[Shape] = Counter()
    for picture in pictures:
        with suppress(InvalidInputError), opened(picture) as image:
            shapes[shape_of(image)] += 1
    return recipe_for(shapes, size, grayscale, default_size)


def decode(pictures: Sequence[Picture], recipe: Recipe, *, threads: int | None = None) -> Array:
    """Decode to uint8 (n, height, width) or (n, height, width, 3). The error names the unreadable pictures."""
    decoded = _decode_chunks([pictures], len(pictures), recipe, threads)
    if decoded.failures:
        raise unreadable({_name(pictures[row], f"row {row}"): why for row, why in decoded.failures.items()})
    return decoded.images


def decode_collection(
    chunks: Chunks,
    count: int,
    recipe: Recipe | None = None,
    *,
    size: Size | None = None,
    grayscale: bool = False,
    default_size: Size | None = None,
    threads: int | None = None,
) -> Decoded:
    """Decode `count` pictures, by the recipe that `choose_recipe` would give unless one is passed."""
    if recipe:
        return _decode_chunks(chunks(), count, recipe, threads)
    # Reading every header first would cost more than decoding small pictures does. So a sample
    # proposes the recipe, and the rare collection that proves it wrong is decoded again.
    rest = iter(chunks())
    first = next(rest, [])
    guess = choose_recipe(
        first[:: len(first) // _SAMPLE + 1], size=size, grayscale=grayscale, default_size=default_size
    )
    decoded = _decode_chunks(chain([first], rest), count, guess, threads)
    recipe = recipe_for(decoded.shapes, size, grayscale, default_size)
    return decoded if recipe == guess else _decode_chunks(chunks(), count, recipe, threads)


def unreadable(failures: Mapping[str, InvalidInputError], remedy: str = "") -> InvalidInputError:
    """One error that names the first few failures and their causes."""
    named = [f"{name}: {why}" for name, why in list(failures.items())[:_MOST_NAMED]]
    if len(failures) > _MOST_NAMED:
        named.append(f"and {len(failures) - _MOST_NAMED:,} more")
    count = f"{len(failures):,} images: " if len(failures) > 1 else ""
    kind = LimitError if all(isinstance(why, LimitError) for why in failures.values()) else InvalidInputError
    return kind(f"Can't read {count}{'; '.join(named)}. {remedy}".rstrip())


def conform(images: Array, recipe: Recipe, *, threads: int | None = None) -> Array:
    """Resize and convert 8-bit images exactly as `decode` does lossless files of them."""
    images = channels_last(images)
    if images.shape[1:] == recipe.shape:
        return images
    if images.ndim == 2 or images.dtype != np.uint8 or 0 in images.shape[1:]:
        raise InvalidInputError(
            f"Only 8-bit images can be made {recipe}; these are {images.dtype} of shape {images.shape}."
        )
    from PIL import Image

    from nearvote.images.conversion import convert

    result = _allocate(len(images), recipe)

    def work(part: slice) -> None:
        _store(result[part], [convert(Image.fromarray(image), recipe) for image in images[part]])

    _in_parts(work, len(images), recipe, 1 if _tiny(images.shape[1:], recipe) else threads)
    return result


def _decode_chunks(chunks: Iterable[Sequence[Picture]], count: int, recipe: Recipe, threads: int | None) -> Decoded:
    from nearvote.images.conversion import decode_one
    from nearvote.images.plain import read_if_small

    images = _allocate(count, recipe)
    shapes: dict[int, Shape] = {}
    failures: dict[int, InvalidInputError] = {}
    tiny, turn = False, Lock()  # while the pictures are tiny, the threads take turns

    def pixels(row: int, picture: Picture) -> bytes:
        try:
            result, shapes[row] = decode_one(picture, recipe)
        except InvalidInputError as error:
            result = bytes(images[row].size)
            failures[row] = type(error)(str(error))  # without the traceback, which holds the full picture
        return result

    def work(part: slice) -> None:
        nonlocal tiny
        with turn if tiny else nullcontext():
            read = list(map(read_if_small, pictures[part]))  # apart from decoding, each keeps its code in the cache
            rows = list(map(pixels, range(start + part.start, start + part.stop), read))
            tiny = _tiny(shapes.get(start + part.start, recipe.shape), recipe)
        _store(images[start:][part], rows)
        advance(len(rows))

    start = 0
    with step("Decoding images", count) as advance:
        for pictures in chunks:
            _in_parts(work, len(pictures), recipe, threads)
            start += len(pictures)
    return Decoded(recipe, images, Counter(shapes.values()), dict(sorted(failures.items())))


def _tiny(shape: tuple[int, ...], recipe: Recipe) -> bool:
    """Whether such a picture takes less time than handing the GIL to another thread and back, several times."""
    return max(shape[0] * shape[1], recipe.height * recipe.width) <= _TINY_PIXELS


def _in_parts(work: Callable[[slice], None], count: int, recipe: Recipe, threads: int | None) -> None:
    """Parts are few enough to cost nothing, many enough to keep all threads busy, and about a megabyte at most."""
    threads = thread_count(threads)
    size = min(64, count // (16 * threads), (1 << 20) // (recipe.height * recipe.width * recipe.channels))
    run_parts(work, count, max(1, size), threads)


def _store(images: Array, rows: list[bytes]) -> None:
    images.data.cast("B")[:] = b"".join(rows)


def _allocate(count: int, recipe: Recipe) -> Array:
    try:
        return np.empty((count, *recipe.shape), np.uint8)
    except MemoryError as error:
        raise LimitError(f"{count:,} images of {recipe} don't fit in memory. Pass a smaller size.") from error


def _name(picture: Picture, otherwise: str) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else otherwise
