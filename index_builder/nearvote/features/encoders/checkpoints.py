"""Finding an encoder's files, on the Hugging Face Hub or in a folder, and telling whether they have changed."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

from nearvote.contract import InvalidInputError, NotFoundError
from nearvote.runtime import step

# All that is ever downloaded: no pickled weights, and no code.
_CONFIG = "config.json"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # the first that exists counts
_WEIGHTS = "model*.safetensors*"  # one file, or shards and their index
_ANSWER_SECONDS = 10


def stop_telemetry() -> None:
    """The Hub's client, and its transfer library, report their use unless told not to."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # the host program may have imported it already


def download(name: str, revision: str | None) -> Path:
    """The folder of a Hub model in the local cache. Its name is the commit. A cached commit needs no network."""
    stop_telemetry()
    if revision and re.fullmatch("[0-9a-f]{40}", revision) and (folder := _cached(name, revision)):
        return folder
    try:
        return _fetch(name, revision)
    except Exception as error:  # the Hub's own errors, the file system's, and those of its HTTP library
        if folder := _cached(name, revision):
            return folder
        raise NotFoundError(
            f"Can't get the encoder {name!r}: it is no folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, the network, and HF_TOKEN for a private model. "
            "The features 'gradients' and 'pixels' need no model."
        ) from error


def _cached(name: str, revision: str | None) -> Path | None:
    """The cached folder, unless a download was cut short."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that the Hub could not have
        config = try_to_load_from_cache(name, _CONFIG, revision=revision)
        if isinstance(config, str) and is_model(Path(config).parent):
            return Path(config).parent
    return None


def _fetch(name: str, revision: str | None) -> Path:
    from huggingface_hub import HfApi, hf_hub_download
    from tqdm import tqdm

    with ExitStack() as steps:

        class Progress(tqdm):  # type: ignore[misc]
            """Shows a file's progress as a step."""

            def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(disable=True)
                self.advance = steps.enter_context(step(f"Downloading {name}", total))
                self.advance(initial)

            def update(self, n: float | None = 1) -> None:
                self.advance(int(n or 0))

        # Asked first, since the calls that download retry for minutes where there is no network.
        model = HfApi().model_info(name, revision=revision, timeout=_ANSWER_SECONDS)
        listed = [file.rfilename for file in model.siblings or []]
        for file in listed:
            if file in _PROCESSORS or fnmatch(file, _WEIGHTS):
                hf_hub_download(name, file, revision=model.sha, tqdm_class=Progress)
                steps.close()
        # By the name that was asked for, which the cache then remembers for a day without a network.
        return Path(hf_hub_download(name, _CONFIG, revision=revision, tqdm_class=Progress)).parent


def places(folder: Path, index: Path | None) -> Iterator[Path]:
    """Where a model's folder may be now: where it was, or moved along with the index that uses it."""
    yield folder
    for home in (index, *index.parents) if index else ():
        for start in reversed(range(1, len(folder.parts))):
            yield home.joinpath(*folder.parts[start:])


def read_json(path: Path, name: str) -> dict[str, Any]:
    """One of a model's descriptions."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise InvalidInputError(f"{name!r} is no Hugging Face vision model: it lacks {path.name}.") from error
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"The {path.name} of {name!r} is damaged ({error}).") from error


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The architecture."""
    return read_json(folder / _CONFIG, name)


def read_processor(folder: Path, name: str) -> dict[str, Any]:
    """The settings of the image processor that the model was published with."""
    settings = read_json(_processor_file(folder), name)
    return dict(settings.get("image_processor", settings))


def weight_files(folder: Path, name: str) -> list[Path]:
    """The safetensors files that make up the model."""
    whole, listing = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not listing.is_file():
        raise InvalidInputError(
            f"{name!r} has no model.safetensors. Pickled weights can run code, so nearvote does not load them. Name a "
            "revision that has safetensors (name@revision) or, if you trust these, save them with save_pretrained()."
        )
    shards = sorted({folder / str(shard) for shard in read_json(listing, name).get("weight_map", {}).values()})
    if missing := set(shards) - set(folder.glob(_WEIGHTS)):
        raise InvalidInputError(f"{name!r} lacks the part {min(missing).name} of its weights.")
    return shards


def fingerprint(folder: Path, name: str) -> str:
    """A SHA-256 digest of all that decides the embeddings: the weights, the architecture and the preprocessing."""
    digest = hashlib.sha256()
    for path in _files(folder, name):
        status = path.stat()
        digest.update(_digest(path, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=64)
def _digest(path: Path, *version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def is_model(folder: Path) -> bool:
    """Whether a folder holds all of a model's files."""
    try:
        return bool(_files(folder, ""))
    except (InvalidInputError, OSError):
        return False


def is_timm(folder: Path, name: str) -> bool:
    """Whether it is a model of the timm library, whose config.json holds its preprocessing too."""
    return "pretrained_cfg" in read_config(folder, name)


def _processor_file(folder: Path) -> Path:
    return next((folder / file for file in _PROCESSORS if (folder / file).is_file()), folder / _PROCESSORS[0])


def _files(folder: Path, name: str) -> list[Path]:
    """All of a model's files. It is an error if one is missing."""
    descriptions = [folder / _CONFIG]
    if not is_timm(folder, name) or _processor_file(folder).is_file():
        read_processor(folder, name)
        descriptions.append(_processor_file(folder))
    weight_files(folder, name)
    return [*descriptions, *sorted(folder.glob(_WEIGHTS))]
