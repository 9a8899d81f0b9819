"""Embeddings from a Hugging Face vision model, pinned to the weights that an index was built with."""

import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nearvote.contract import Array, ConflictError, InvalidInputError, NotFoundError, UnsupportedError
from nearvote.features import checkpoints
from nearvote.features.extractor import with_channels

if TYPE_CHECKING:
    from nearvote.features.network import Network

_loading = threading.Lock()


@dataclass(frozen=True)
class Encoder:
    """A pretrained model. It loads at the first image, so that an index can be inspected without torch."""

    name: str
    folder: str | None  # for a local model
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str
    preferred_size: int

    @classmethod
    def pin(cls, source: str) -> Self:
        """Take the present state of a local folder, or else of the Hub's model of that name."""
        local = Path(source).expanduser()
        if not local.is_dir() and "/" not in source:
            raise InvalidInputError(
                "features must be 'pixels', 'gradients', a Hugging Face model such as 'facebook/dinov2-small', "
                f"or a model's folder, not {source!r}."
            )
        _require_extra(source)
        if local.is_dir():
            files = local.resolve()
            # Callers of a server see the name, and must not learn its paths.
            name, folder, revision = f"local/{files.name}", str(files), None
        else:
            files = checkpoints.download(source, None)
            name, folder, revision = source, None, files.name
        fingerprint = checkpoints.fingerprint(files, source)
        inputs = checkpoints.read_inputs(files, source)
        return cls(name, folder, revision, fingerprint, max(inputs.height, inputs.width))

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {"metric": "cosine", "weights": "softmax", "k": 20}

    def __call__(self, images: Array, threads: int) -> Array:
        images = with_channels(images, self.name)
        with _loading:
            network = _network(self)
        return network.embed(images, threads)

    def settings(self) -> dict[str, Any]:
        return asdict(self)


@lru_cache(maxsize=4)  # indexes that share a model share one copy, and a server's reload does not load it again
def _network(encoder: Encoder) -> "Network":
    _require_extra(encoder.name)
    files = Path(encoder.folder) if encoder.folder else checkpoints.download(encoder.name, encoder.revision)
    if not files.is_dir():
        raise NotFoundError(f"The index needs the encoder that was in {files}. Put it back there, or build again.")
    if checkpoints.fingerprint(files, encoder.name) != encoder.fingerprint:
        raise ConflictError(
            f"The files of {encoder.name!r} have changed since the index was built, so new embeddings would not "
            "match the stored ones. Put the old files back, or build again."
        )
    from nearvote.features.network import Network

    return Network(files, encoder.name)


def _require_extra(name: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UnsupportedError(
            f"The encoder {name!r} needs torch and transformers. In nearvote's clone, run: pip install '.[encoders]'"
        )
