"""Extractors by name. Each is imported only once it is asked for, since numba and torch load slowly."""

from collections.abc import Mapping
from typing import Any

from nearvote.contract import InvalidInputError
from nearvote.features.extractor import Extractor, Pixels


def create_extractor(name: str, *, deskew: bool = False) -> Extractor:
    """Make `pixels`, `gradients`, or the encoder that a Hugging Face name or a local folder holds."""
    if deskew and name != "gradients":
        raise InvalidInputError(f"deskew goes with features='gradients', not with {name!r}.")
    return restore_extractor({"name": name, "deskew": True} if deskew else {"name": name})


def restore_extractor(settings: Mapping[str, Any]) -> Extractor:
    """Make again the extractor whose `settings()` these are."""
    options = dict(settings)
    name = options.pop("name")
    if name == "pixels":
        return Pixels()
    if name == "gradients":
        from nearvote.features.gradients import Gradients

        return Gradients(**options)
    from nearvote.features.encoders import Encoder

    return Encoder(name, **options)
