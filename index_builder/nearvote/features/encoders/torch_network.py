"""Any other vision model, run by transformers. This is the one module that imports torch."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from PIL import Image

from nearvote.contract import Array, UnsupportedError
from nearvote.features.encoders.checkpoints import read_config
from nearvote.features.encoders.preprocessing import Inputs, measured_inputs

Result = TypeVar("Result")

# Input pixels in one forward pass: few enough for a core's cache, or enough to fill a GPU.
_CPU_PASS_PIXELS = 4 * 224 * 224
_GPU_PASS_PIXELS = 128 * 224 * 224

if find_spec("torchvision"):
    try:
        import torchvision
    except RuntimeError:
        # It was built for another torch, which would break every model. Only its compiled operators fail, and neither
        # transformers' encoders nor timm's call them.
        sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
        sys.modules.pop("torchvision.extension", None)
        import torchvision  # noqa: F401


class TorchNetwork:
    """Maps images to the model's pooled output, on a GPU if there is one."""

    def __init__(
        self, folder: Path, name: str, inputs: Inputs, *, assume_class_token: bool, cpu_bfloat16: bool
    ) -> None:
        self._device, self._dtype = choose_device()
        if self._device.type == "cpu" and not cpu_bfloat16:  # which would change a label in 70 between processors
            self._dtype = torch.float32
        model, untrained = _apart(lambda: _load(folder, name, self._dtype), 1)
        self._model = model.to(self._device).eval()
        # A ViT that was trained to classify has no pooler, and transformers fills one with random numbers.
        self._has_pooler = not untrained
        self._has_class_token = assume_class_token or any(
            key.endswith(("cls_token", "class_embedding")) for key, _ in model.named_parameters()
        )
        self._matrix, self._offset = (torch.tensor(x, device=self._device) for x in (inputs.matrix, inputs.offset))
        # Whole passes side by side keep cores busier than one pass split among them, which waits at every layer.
        self.side_by_side = self._device.type == "cpu"
        pixels = _CPU_PASS_PIXELS if self.side_by_side else _GPU_PASS_PIXELS
        self.pass_size = max(1, pixels // (inputs.height * inputs.width))
        self._try_out(name, inputs)

    def embed(self, images: Array, threads: int) -> list[Array]:
        """Map (n, height, width, channels) pixels to (n, d)."""
        return [_apart(lambda: self._forward(images), threads)]

    def _forward(self, images: Array) -> Array:
        with torch.inference_mode():
            # Bytes cross to a GPU as they are, at a quarter of the size of floats.
            own_copy = np.array(images, np.uint8 if images.dtype == np.uint8 else np.float32, order="C")
            pixels = torch.from_numpy(own_copy).to(self._device).float().expand(-1, -1, -1, len(self._offset))
            pixels = (pixels @ self._matrix + self._offset).permute(0, 3, 1, 2).to(self._dtype)
            output = getattr(self._model, "get_image_features", self._model)(pixel_values=pixels)
            pooled = output.get("pooler_output") if self._has_pooler else None
            if pooled is None:
                states = output.last_hidden_state.float()
                if states.ndim == 4:  # a map of features
                    pooled = states.mean(dim=(2, 3))
                else:
                    pooled = states[:, 0] if self._has_class_token else states.mean(dim=1)
            return np.asarray(pooled.flatten(1).float().cpu())

    def _try_out(self, name: str, inputs: Inputs) -> None:
        """Check that the model embeds an image, and the same way twice."""
        noise = np.random.default_rng(0).integers(0, 256, (1, inputs.height, inputs.width, 1), np.uint8)
        try:
            first, second = self.embed(noise.repeat(2, axis=0), 1)[0]
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"{name!r} does not work as an image encoder: {_first_line(error)}") from error
        if not np.allclose(first, second, atol=1e-3 * np.linalg.norm(first)):
            raise UnsupportedError(f"{name!r} embeds the same image differently each time, so it can't be used.")


def processor_inputs(folder: Path, name: str) -> Inputs:
    """What the model's own image processor makes of pictures."""
    channels = 1 if read_config(folder, name).get("num_channels") == 1 else 3

    def process(colour: list[int]) -> Array:
        picture = Image.new("RGB", (256, 256), tuple(colour * 3)[:3])
        given = picture if channels == 3 else np.asarray(picture)[..., :1].copy()
        return np.asarray(processor(images=given, return_tensors="pt")["pixel_values"][0].float())

    try:
        with _quietly():
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            return _apart(lambda: measured_inputs(process, channels, name), 1)
    except UnsupportedError:
        raise
    except Exception as error:  # processors share no base class for their complaints
        raise UnsupportedError(
            f"{name!r} does not work as an image encoder without the model's own code: {_first_line(error)}"
        ) from error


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


def _apart(work: Callable[[], Result], threads: int) -> Result:
    """Run torch on a thread of its own. A caller's thread that had led an OpenMP team would hang after a fork."""

    def limited() -> Result:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return work()
        finally:
            torch.set_num_threads(before)

    with ThreadPoolExecutor(1, "nearvote-torch") as thread:
        return thread.submit(limited).result()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
