"""Extractors by name. Each is imported only once it is asked for, since numba loads slowly."""

import os
from collections.abc import Mapping
from typing import Any

from nearvote.contract import InvalidInputError
from nearvote.features.encoders import Encoder
from nearvote.features.extractor import Extractor, Pixels

DEFAULT_ENCODER = "facebook/dinov2-small"


def create_extractor(name: str | os.PathLike[str], *, deskew: bool = False) -> Extractor:
    """Make `pixels`, `gradients`, or the encoder that a Hugging Face name or a local folder holds."""
    if name == "gradients":
        return restore_extractor({"name": name, "deskew": bool(deskew)})
    if deskew:
        raise InvalidInputError(f"deskew goes with features='gradients', not with {name!r}.")
    return Pixels() if name == "pixels" else Encoder.pin(str(name))


def restore_extractor(settings: Mapping[str, Any]) -> Extractor:
    """Make again the extractor whose `settings()` these are."""
    if settings["name"] == "pixels":
        return Pixels()
    if settings["name"] == "gradients":
        from nearvote.features.gradients import Gradients

        return Gradients(settings["deskew"])
    return Encoder(**settings)
