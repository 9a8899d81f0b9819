"""Embeddings from a Hugging Face vision model, pinned to the weights and the method that an index was built with."""

import base64
import math
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, ConflictError, InvalidInputError, NotFoundError, UnsupportedError
from nearvote.features.encoders import cache, checkpoints, networks
from nearvote.features.encoders.efforts import COMMITS, Method, check_effort
from nearvote.features.encoders.networks import Network
from nearvote.features.encoders.preprocessing import Inputs, resize
from nearvote.features.extractor import with_channels
from nearvote.runtime import Advance, free_at_fork, run_parts, step

_LEAST_AGREEMENT = 0.98  # a cosine, which 16-bit arithmetic passes and a broken or changed computation does not
_loading = free_at_fork(threading.Lock())


@dataclass(frozen=True)
class Encoder:
    """A pretrained model. Once restored, it loads at the first image, so that an index can be inspected without it.

    The defaults describe the indexes of release 0.1.0, which stored only the fields that have none.
    """

    name: str
    folder: str | None  # for a local model
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str
    preferred_size: int
    effort: str = "plain"
    method: Method = field(default_factory=Method)
    inputs: Inputs | None = None  # None: as the processor's settings declare them
    probe: str | None = None  # the embedding of a test card, as base64 of float16
    index_folder: Path | None = None  # not stored: a local model is also looked for around it

    @classmethod
    def pin(cls, source: str, effort: str) -> Self:
        """Take the present state of a local folder, or else of the Hub's `owner/name` or `owner/name@revision`."""
        check_effort(effort)
        local = Path(source).expanduser()
        if local.is_dir():
            files = local.resolve()
            # Callers of a server see the name, and must not learn its paths.
            name, folder, revision = f"local/{files.name}", str(files), None
        elif "/" in source:
            name, _, asked = source.partition("@")
            files = checkpoints.download(name, asked or COMMITS.get(name))
            folder, revision = None, files.name
        else:
            raise InvalidInputError(
                "features must be 'pixels', 'gradients', a Hugging Face model such as 'facebook/dinov2-small', "
                f"or a model's folder, not {source!r}."
            )
        fingerprint = checkpoints.fingerprint(files, source)
        method, inputs = networks.plan(files, source, effort)
        encoder = cls(name, folder, revision, fingerprint, max(inputs[:2]), effort, method, inputs)
        with _loading:
            network, _ = networks.load(files, name, fingerprint, method, inputs)
        probe = encoder._encode(network, inputs, _test_card(), 1, lambda _: None)
        if not np.isfinite(probe).all():
            raise UnsupportedError(f"{source!r} gives embeddings that are not finite, so its files must be damaged.")
        return replace(encoder, probe=base64.b64encode(probe.astype("<f2").tobytes()).decode())

    @classmethod
    def restore(cls, settings: Mapping[str, Any], index_folder: Path | None) -> Self:
        """The reverse of `settings`."""
        inputs = settings.get("inputs")
        parsed: dict[str, Any] = {
            "method": Method(**settings.get("method", {})),
            "inputs": inputs and Inputs.of(*inputs),
            "index_folder": index_folder and index_folder.absolute(),
        }
        return cls(**{**settings, **parsed})

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "index_folder"}

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {"metric": "cosine", "weights": "softmax", "k": 20}

    def __call__(self, images: Array, threads: int) -> Array:
        images = with_channels(images, self.name)
        if not len(images):
            return self(np.zeros((1, *images.shape[1:]), np.uint8), threads)[:0]
        with step(f"Encoding with {self.name}", len(images)) as advance:
            identity = self.fingerprint, self.method, self.inputs, self.probe
            return cache.through(
                identity, images, lambda new: self._encode(*_checked(self), new, threads, advance), advance
            )

    def _encode(self, network: Network, inputs: Inputs, images: Array, threads: int, advance: Advance) -> Array:
        if images.shape[3] not in (1, len(inputs.offset)):
            raise InvalidInputError(
                f"{self.name!r} takes images of {len(inputs.offset)} channels, not {images.shape[3]}."
            )
        workers = min(threads, len(images)) if network.side_by_side else 1
        pass_size = min(network.pass_size, math.ceil(len(images) / workers))
        passes: dict[int, Array] = {}

        def encode(part: slice) -> None:
            resized = np.stack([resize(image, inputs.height, inputs.width) for image in images[part]])
            pieces = network.embed(resized, threads // workers)
            lengths = [1.0, self.method.patches][: len(pieces)]
            if self.method.colour:
                pieces, lengths = [*pieces, _colours(images[part])], [*lengths, self.method.colour]
            joined = np.hstack([length * _unit(piece) for piece, length in zip(pieces, lengths, strict=True)])
            passes[part.start] = _unit(joined).astype(np.float32)
            advance(part.stop - part.start)

        run_parts(encode, len(images), pass_size, workers)
        return np.concatenate([passes[start] for start in sorted(passes)])


def _unit(rows: Array) -> Array:
    rows = rows.astype(np.float64)
    return np.asarray(rows / np.maximum(np.sqrt(np.square(rows).sum(axis=1, keepdims=True)), 1e-12))


def _colours(images: Array) -> Array:
    """The roots of each image's colour histogram. Encoders are trained to ignore colour, and it parts many classes."""
    from nearvote.features.encoders.kernels.pixels import HUES, SATURATIONS, VALUES, count_colours

    counts = np.zeros((len(images), HUES, SATURATIONS, VALUES))
    for image, own in zip(images, counts, strict=True):
        count_colours(
            np.array(image if image.dtype == np.uint8 else np.rint(image).clip(0, 255), np.uint8, order="C"), own
        )
    return np.asarray(np.sqrt(counts.reshape(len(images), -1)))


def _test_card() -> Array:
    """Rings on a slope, in grey, which every model takes. Stored probes depend on it, so it may never change."""
    y, x = np.ogrid[:96, :96]
    card = x + y // 2 + 100 * (((x - 40) ** 2 + (y - 56) ** 2) // 300 % 2)
    return np.array(card[None, :, :, None], np.uint8)


@lru_cache(maxsize=8)
def _checked(encoder: Encoder) -> tuple[Network, Inputs]:
    """The network of a restored encoder, once its files and its probe are found unchanged."""
    with _loading:
        network, inputs = networks.load(
            _find(encoder), encoder.name, encoder.fingerprint, encoder.method, encoder.inputs
        )
    if encoder.probe:
        stored = np.frombuffer(base64.b64decode(encoder.probe), "<f2")
        found = encoder._encode(network, inputs, _test_card(), 1, lambda _: None)[0]
        if found.shape != stored.shape or not (found * stored).sum() >= _LEAST_AGREEMENT:
            raise ConflictError(
                f"{encoder.name!r} computes other embeddings here than where the index was built, so its answers would "
                "be wrong. Use the same releases of nearvote and its dependencies in both places, or build again here."
            )
    return network, inputs


def _find(encoder: Encoder) -> Path:
    if encoder.folder:
        places = checkpoints.places(Path(encoder.folder), encoder.index_folder)
        found = [place for place in dict.fromkeys(places) if checkpoints.is_model(place)]
    else:
        found = [checkpoints.download(encoder.name, encoder.revision)]
    if not found:
        raise NotFoundError(
            f"The index needs the encoder that was in {encoder.folder}. Put it back there, or beside the index."
        )
    for place in found:
        if checkpoints.fingerprint(place, encoder.name) == encoder.fingerprint:
            return place
    raise ConflictError(
        f"The files of {encoder.name!r} have changed since the index was built, so new embeddings would not "
        "match the stored ones. Put the old files back, or build again."
    )
