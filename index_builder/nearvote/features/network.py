"""A pretrained vision model, loaded and run. This is the one module that imports torch and transformers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from nearvote.contract import Array, InvalidInputError, UnsupportedError
from nearvote.features.checkpoints import read_inputs
from nearvote.runtime import run_parts, step

# Input pixels in one forward pass: few enough for a core's cache, or enough to fill a GPU.
_CPU_PASS_PIXELS = 4 * 224 * 224
_GPU_PASS_PIXELS = 128 * 224 * 224


class Network:
    """Maps images to embeddings of unit length, on a GPU if there is one."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name = name
        self._inputs = read_inputs(folder, name)
        self._device, self._dtype = choose_device()
        model, untrained = _load(folder, name, self._dtype)
        self._model = model.to(self._device).eval()
        # A ViT that was trained to classify has no pooler, and transformers fills one with random numbers.
        self._has_pooler = not untrained
        self._mean, self._deviation = (
            torch.tensor(values, device=self._device)[:, None, None]
            for values in (self._inputs.mean, self._inputs.deviation)
        )
        self._width = self._try_out()

    def embed(self, images: Array, threads: int) -> Array:
        """Map (n, height, width, channels) pixels to (n, d) float32."""
        channels = len(self._inputs.mean)
        if images.shape[3] not in (1, channels):
            raise InvalidInputError(f"{self._name!r} takes images of {channels} channels, not {images.shape[3]}.")
        on_cpu = self._device.type == "cpu"
        pixels = max(self._inputs.height * self._inputs.width, images.shape[1] * images.shape[2])
        # Whole passes side by side keep cores busier than one pass split among them, which waits at every layer.
        workers = max(1, min(threads, len(images))) if on_cpu else 1
        pass_size = min((_CPU_PASS_PIXELS if on_cpu else _GPU_PASS_PIXELS) // pixels, math.ceil(len(images) / workers))
        embeddings = np.empty((len(images), self._width), np.float32)

        with step(f"Encoding with {self._name}", len(images)) as advance, _keeping_thread_setting():

            def encode(part: slice) -> None:
                torch.set_num_threads(threads // workers)  # holds for the calling thread
                embeddings[part] = self._forward(images[part])
                advance(part.stop - part.start)

            run_parts(encode, len(images), max(1, pass_size), workers)
        return embeddings

    def _forward(self, images: Array) -> Array:
        size = self._inputs.height, self._inputs.width
        with torch.inference_mode():
            # Bytes cross to a GPU as they are, at a quarter of the size of floats.
            own_copy = np.array(images, np.uint8 if images.dtype == np.uint8 else np.float32, order="C")
            pixels = torch.from_numpy(own_copy).to(self._device).permute(0, 3, 1, 2).float()
            if pixels.shape[2:] != size:
                shrinking = pixels.shape[2] > size[0] or pixels.shape[3] > size[1]
                pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=shrinking)
            pixels = ((pixels - self._mean) / self._deviation).to(self._dtype)  # grey spreads over the channels
            output = getattr(self._model, "get_image_features", self._model)(pixel_values=pixels)
            pooled = output.get("pooler_output") if self._has_pooler else None
            if pooled is None:
                states = output.last_hidden_state  # tokens, the class token first; or a map of features
                pooled = states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))
            return np.asarray(torch.nn.functional.normalize(pooled.flatten(1).float()).cpu())

    def _try_out(self) -> int:
        """Check that the model embeds an image, and the same way twice. Return the embedding's width."""
        noise = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 1), np.uint8)
        try:
            first, second = self._forward(noise.repeat(2, axis=0))
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"{self._name!r} does not work as an image encoder: {_first_line(error)}") from error
        if not np.allclose(first, second, atol=1e-3):
            raise UnsupportedError(f"{self._name!r} embeds the same image differently each time, so it can't be used.")
        return len(first)


def choose_device() -> tuple[Any, Any]:
    """The fastest device, and the fastest precision that it computes in natively."""
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.device("cuda"), torch.bfloat16 if native else torch.float16
    if torch.backends.mps.is_available():
        return torch.device("mps"), torch.float16
    native = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.device("cpu"), torch.bfloat16 if native else torch.float32


def _load(folder: Path, name: str, dtype: Any) -> tuple[Any, list[str]]:
    """The model without any task's head, and those of its pooler's weights that the files lack."""
    try:
        with _quietly():
            model, report = transformers.AutoModel.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # transformers and safetensors share no base class for a bad file
        raise UnsupportedError(
            f"transformers can't load {name!r} from safetensors and without the model's own code: {_first_line(error)}"
        ) from error
    untrained = sorted(report["missing_keys"])
    if essential := [key for key in untrained if "pooler" not in key and "mask_token" not in key]:
        raise UnsupportedError(f"{name!r} lacks {len(essential)} of its weights, such as {essential[0]}.")
    return model, [key for key in untrained if "pooler" in key]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' report on unused weights and its progress bar, and leave its settings as they were."""
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


@contextmanager
def _keeping_thread_setting() -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
