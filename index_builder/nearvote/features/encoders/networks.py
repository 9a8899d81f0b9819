"""Choosing what runs a model, and loading it."""

import sys
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from nearvote.contract import Array, UnsupportedError
from nearvote.features.encoders import checkpoints
from nearvote.features.encoders.efforts import Method, method_for
from nearvote.features.encoders.preprocessing import Inputs, declared_inputs


class Network(Protocol):
    """A loaded model."""

    pass_size: int  # the most images that it takes at once
    side_by_side: bool  # whether several threads should each run a pass

    def embed(self, images: Array, threads: int) -> list[Array]:
        """Map (n, height, width, channels) pixels of the model's size to its pooled outputs, each (n, d)."""


def plan(files: Path, name: str, effort: str) -> tuple[Method, Inputs]:
    """How to use a model, and the pixels to give it."""
    from nearvote.features.encoders.dinov2 import Architecture

    architecture = Architecture.read(checkpoints.read_config(files, name))
    method = method_for(effort, name, architecture is not None)
    processor = checkpoints.read_processor(files, name) if architecture else {}
    if architecture and processor.get("image_processor_type", "Bit").startswith("Bit"):  # which has no surprises
        inputs = declared_inputs(processor, name)
    else:
        inputs = _torch(files, name).processor_inputs(files, name)
    if architecture and method.zoom != 1:
        height, width = (
            architecture.patch * max(1, round(side * method.zoom / architecture.patch)) for side in inputs[:2]
        )
        inputs = inputs._replace(height=height, width=width)
    return method, inputs


@lru_cache(maxsize=4)  # indexes that share a model share one copy, and a server's reload does not load it again
def load(files: Path, name: str, fingerprint: str, method: Method, given: Inputs | None) -> tuple[Network, Inputs]:
    """The network and its inputs. Indexes of release 0.1.0 give none, and keep its reading of the model."""
    from nearvote.features.encoders.dinov2 import Architecture, Dinov2

    inputs = given or declared_inputs(checkpoints.read_processor(files, name), name)
    architecture = Architecture.read(checkpoints.read_config(files, name))
    is_plain, is_first_release = method == Method(), given is None
    # Release 0.1.0 ran torch in 16 bits where it could, and only torch rounds like that.
    prefers_torch = is_plain and _has_torch() and (is_first_release or _has_cuda())
    if architecture and not prefers_torch:
        return Dinov2(files, name, architecture, inputs, method), inputs
    network = _torch(files, name).TorchNetwork(
        files, name, inputs, assume_class_token=is_first_release, cpu_bfloat16=is_plain
    )
    return network, inputs


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def _has_cuda() -> bool:
    """Whether torch can use an NVIDIA GPU. It takes seconds to import, so the driver is looked for first."""
    has_driver = sys.platform == "win32" or any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))
    if not has_driver:
        return False
    from nearvote.features.encoders.torch_network import choose_device

    return bool(choose_device()[0].type == "cuda")


def _torch(files: Path, name: str) -> Any:
    """The module that runs models on torch, or an error that names the extra to install."""
    is_timm = checkpoints.is_timm(files, name)
    extra, needs = ("timm", ["torch", "transformers", "timm"]) if is_timm else ("encoders", ["torch", "transformers"])
    if missing := [package for package in needs if not find_spec(package)]:
        raise UnsupportedError(
            f"The encoder {name!r} needs {' and '.join(missing)}. In nearvote's clone, run: pip install '.[{extra}]'"
        )
    checkpoints.stop_telemetry()
    from nearvote.features.encoders import torch_network

    return torch_network
