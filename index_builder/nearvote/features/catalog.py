"""Extractors by name. Each is imported only once it is asked for, since numba loads slowly."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nearvote.contract import InvalidInputError
from nearvote.features.encoders import DEFAULT_ENCODER, Encoder
from nearvote.features.extractor import Extractor, Pixels


def create_extractor(name: str | os.PathLike[str], *, deskew: bool = False, effort: str | None = None) -> Extractor:
    """Make `pixels`, `gradients`, or the encoder that a Hugging Face name or a local folder holds."""
    if effort is not None and name in ("pixels", "gradients"):
        raise InvalidInputError(f"effort goes with an encoder, such as {DEFAULT_ENCODER!r}, not with {name!r}.")
    if name == "gradients":
        from nearvote.features.gradients import Gradients

        return Gradients(bool(deskew))
    if deskew:
        raise InvalidInputError(f"deskew goes with features='gradients', not with {name!r}.")
    return Pixels() if name == "pixels" else Encoder.pin(str(name), "balanced" if effort is None else effort)


def restore_extractor(settings: Mapping[str, Any], index_folder: Path | None = None) -> Extractor:
    """Make again the extractor whose `settings()` these are. A local model may have moved with its index."""
    if settings["name"] == "pixels":
        return Pixels()
    if settings["name"] == "gradients":
        from nearvote.features.gradients import Gradients

        return Gradients(settings["deskew"], settings.get("color_slots", 2))  # as release 0.1.0 had it
    return Encoder.restore(settings, index_folder)
