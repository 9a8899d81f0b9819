"""What a client and an index must agree on, for a picture to give the same pixels through either."""

import os
import stat
from typing import IO, TYPE_CHECKING

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.queries import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

RANGE_KEY = "nearvote grey range"
"""The PNG text in which a client passes on `grey_range`, as two numbers."""

FULL_RANGE = 0, 65535

_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _SIGNED = 0, 2


def path_of(picture: Picture) -> str | None:
    """The picture's path, if it is one."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else None


def open_picture(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a picture's file. Opening a pipe can wait for ever, and a device can be endless, so neither is touched."""
    mode = os.stat(path).st_mode  # noqa: PTH116
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # `open` has its own words for a folder
        raise InvalidInputError("a pipe, socket or device, and no file")
    return open(path, "rb")  # noqa: PTH123


def grey_range(image: "Image") -> tuple[int, int] | None:
    """The values of black and of white, if the picture is grey of more than 8 bits. Pillow's mode does not tell."""
    tags = getattr(image, "tag_v2", {})
    if image.mode == "I" and image.format == "PPM":
        return FULL_RANGE
    if image.mode in ("I", "F") or _SIGNED in tags.get(_SAMPLE_FORMAT, ()):
        raise InvalidInputError("its signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        return None
    if RANGE_KEY in image.info:
        black, white = map(int, image.info[RANGE_KEY].split())
        if black == white or not 0 <= min(black, white) <= max(black, white) <= FULL_RANGE[1]:
            raise ValueError(f"its {RANGE_KEY} is no range of 16 bits")
        return black, white
    most = 2 ** tags.get(_BITS, (16,))[0] - 1
    return (most, 0) if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else (0, most)
