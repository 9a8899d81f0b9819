"""A list of pictures -> one array, on all cores. Each thread holds one picture at full size at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from threading import Lock

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError, Picture, check_memory
from nearvote.contract.pictures import path_of
from nearvote.images.layout import channels_last
from nearvote.images.recipe import Recipe, Shape
from nearvote.runtime import run_parts, thread_count

_TINY_PIXELS = 64 * 64


def count_pixels(picture: Picture) -> int:
    """The pixels that a picture holds, from its header alone. 0 if it is unreadable, which decoding will say."""
    from nearvote.images.opening import opened

    with suppress(InvalidInputError), opened(picture) as image:
        return image.width * image.height  # not its shape: to tell a palette's colours, Pillow decodes the picture
    return 0


def read_shapes(pictures: Iterable[Picture]) -> Counter[Shape]:
    """How many pictures have each shape, from their headers. Unreadable ones are left for decoding to name."""
    from nearvote.images.opening import opened, shape_of

    shapes: Counter[Shape] = Counter()
    for picture in pictures:
        with suppress(InvalidInputError), opened(picture) as image:
            shapes[shape_of(image)] += 1
    return shapes


def decode(pictures: Sequence[Picture], recipe: Recipe, *, threads: int | None = None) -> Array:
    """Decode to (n, height, width) or (n, height, width, 3). The error names the unreadable pictures."""
    images = allocate(len(pictures), recipe)
    if failures := decode_into(images, pictures, recipe, threads)[1]:
        raise unreadable(failures, lambda row: path_of(pictures[row]))
    return images


def decode_into(
    images: Array, pictures: Sequence[Picture], recipe: Recipe, threads: int | None
) -> tuple[Counter[Shape], dict[int, InvalidInputError]]:
    """Fill `images`. Returns how many pictures came in each shape, and the error of each row that holds none."""
    from nearvote.images.conversion import decode_one
    from nearvote.images.plain import read_if_small

    shapes: dict[int, Shape] = {}
    failures: dict[int, InvalidInputError] = {}
    tiny, turn = False, Lock()  # while the pictures are tiny, the threads take turns

    def pixels(row: int, picture: Picture) -> bytes:
        try:
            result, shapes[row] = decode_one(picture, recipe)
        except InvalidInputError as error:
            result = bytes(images[row].nbytes)
            failures[row] = type(error)(str(error))  # without the traceback, which holds the full picture
        return result

    def work(part: slice) -> None:
        nonlocal tiny
        with turn if tiny else nullcontext():
            read = list(map(read_if_small, pictures[part]))  # apart from decoding, each keeps its code in the cache
            rows = list(map(pixels, range(part.start, part.stop), read))
            tiny = _tiny(shapes.get(part.start, recipe.shape), recipe)
        _store(images[part], rows)

    _in_parts(work, len(pictures), recipe, threads)
    return Counter(shapes.values()), dict(sorted(failures.items()))


def unreadable(
    failures: Mapping[int, InvalidInputError], name: Callable[[int], str | None], remedy: str = ""
) -> InvalidInputError:
    """One error for the rows that could not be decoded."""
    kind = LimitError if all(isinstance(why, LimitError) for why in failures.values()) else InvalidInputError
    return kind.at({row: str(why) for row, why in failures.items()}, f"Can't read {{rows}}. {remedy}".rstrip(), name)


def conform(images: Array, recipe: Recipe, *, threads: int | None = None) -> Array:
    """Resize and convert 8-bit images, or 16-bit grey ones, exactly as `decode` does lossless files of them."""
    images = channels_last(images)
    is_deep = recipe.deep and images.dtype == np.uint16 and images.ndim == 3
    if images.shape[1:] == recipe.shape and not is_deep:
        return images
    if images.ndim == 2 or not (images.dtype == np.uint8 or is_deep) or 0 in images.shape[1:]:
        raise InvalidInputError(
            f"Only 8-bit images can be made {recipe}; these are {images.dtype} of shape {images.shape}."
        )
    from PIL import Image

    from nearvote.images.conversion import convert

    result = allocate(len(images), recipe)

    def work(part: slice) -> None:
        _store(result[part], [convert(Image.fromarray(image), recipe) for image in images[part]])

    _in_parts(work, len(images), recipe, 1 if _tiny(images.shape[1:], recipe) else threads)
    return result


def allocate(count: int, recipe: Recipe) -> Array:
    """Room for so many decoded pictures."""
    size = count * recipe.height * recipe.width * recipe.channels * recipe.dtype.itemsize
    check_memory(size, f"{count:,} images of {recipe}", "Pass a smaller size.")
    return np.empty((count, *recipe.shape), recipe.dtype)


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
