"""Finding an encoder's files, on the Hugging Face Hub or in a folder, and telling whether they have changed."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nearvote.contract import InvalidInputError, NotFoundError

_log = logging.getLogger("nearvote")

# All that is ever downloaded: no pickled weights, and no code.
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")
_WEIGHTS = "model*.safetensors*"  # one file, or shards and their index


class Inputs(NamedTuple):
    """What a model expects to be fed. The mean and the deviation are per channel, on a scale of 0 to 255."""

    height: int
    width: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


def download(name: str, revision: str | None) -> Path:
    """The folder of a Hub model in the local cache. Its name is the commit. A cached commit needs no network."""
    from huggingface_hub import snapshot_download

    patterns = [*_DESCRIPTIONS, _WEIGHTS]
    if revision:
        with suppress(OSError):
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
    _log.info("Fetching %s from the Hugging Face Hub, unless it is cached.", name)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's own errors, the file system's, and those of its HTTP library
        raise NotFoundError(
            f"Can't get the encoder {name!r}: it is no folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, the network, and HF_TOKEN for a private model."
        ) from error


def fingerprint(folder: Path, name: str) -> str:
    """A SHA-256 digest of all that decides the embeddings: the weights, the architecture and the preprocessing."""
    weights = sorted(folder.glob(_WEIGHTS))
    if missing := [file for file in _DESCRIPTIONS if not (folder / file).is_file()]:
        raise InvalidInputError(f"{name!r} is no Hugging Face vision model: it lacks {' and '.join(missing)}.")
    if not weights:
        raise InvalidInputError(
            f"{name!r} has no model.safetensors. Pickled weights can run code, so nearvote does not load them; "
            "if you trust these, save them again with transformers' save_pretrained()."
        )
    digest = hashlib.sha256()
    for path in [*(folder / file for file in _DESCRIPTIONS), *weights]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_inputs(folder: Path, name: str) -> Inputs:
    """Read the preprocessing that the model was published with."""
    try:
        recipe = json.loads((folder / "preprocessor_config.json").read_bytes())
        size = recipe["crop_size"] if recipe.get("do_center_crop") else recipe["size"]
        if isinstance(size, dict):
            size = size.get("shortest_edge") or (size["height"], size["width"])
        height, width = (size, size) if isinstance(size, int) else size
        unit = 1 / recipe.get("rescale_factor", 1 / 255) if recipe.get("do_rescale", True) else 1
        normalized = recipe.get("do_normalize", True)
        mean, deviation = (recipe["image_mean"], recipe["image_std"]) if normalized else ([0] * 3, [1] * 3)
        return Inputs(int(height), int(width), tuple(unit * x for x in mean), tuple(unit * x for x in deviation))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"The preprocessor_config.json of {name!r} must give size, image_mean and image_std ({error!r})."
        ) from error
