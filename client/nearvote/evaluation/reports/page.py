"""Fills a template. Everything is escaped, and the page's own policy forbids scripts and any load."""

import base64
import io
import os
from functools import cache
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from nearvote.contract import Array, StorageError

NEIGHBORS_SHOWN = 5
_THUMBNAIL_SIDE = 128


def write_page(path: str | os.PathLike[str], template: str, **values: object) -> None:
    """Write one self-contained page."""
    page = _environment().get_template(template).render(values)
    try:
        Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise StorageError(f"Can't write the report to {path}: {error.strerror}.") from error


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("nearvote.evaluation.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def thumbnail(image: Array, value_range: tuple[float, float] | None = None) -> str | None:
    """An image as a data address, or None for a plain vector.

    `value_range` is shown as black to white. It is 0 to 255 for 8-bit images, and else the image's own range.
    """
    if image.ndim < 2:
        return None
    if value_range or image.dtype != np.uint8:
        low, high = value_range or (float(image.min()), float(image.max()))
        image = np.clip((image.astype(np.float64) - low) * 255 / (high - low or 1), 0, 255).round().astype(np.uint8)
    if image.ndim == 3:
        image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    picture = Image.fromarray(image)
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
