"""DINOv2 on this package's own kernels, straight from its safetensors."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from nearvote.contract import Array, UnsupportedError
from nearvote.features.encoders import checkpoints
from nearvote.features.encoders.efforts import Method
from nearvote.features.encoders.kernels.layout import Arena, Scratch, Shape, State, round_up, view
from nearvote.features.encoders.kernels.packing import pack
from nearvote.features.encoders.kernels.products import LANES
from nearvote.features.encoders.kernels.transformer import run_stages
from nearvote.features.encoders.preprocessing import Inputs, resize
from nearvote.runtime import run_parts

_LEAST_SHARE = 18  # tokens: for fewer, waking a thread takes longer than the work
_MOST_THREADS = 8  # on one picture


class Architecture(NamedTuple):
    """What config.json says of a DINOv2."""

    width: int
    heads: int
    hidden: int
    blocks: int
    patch: int
    epsilon: float

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Architecture | None":
        """None for any other model, and for the variants that the kernels lack."""
        get = config.get
        if (get("model_type"), get("hidden_act", "gelu"), bool(get("use_swiglu_ffn"))) != ("dinov2", "gelu", False):
            return None
        width, heads, ratio = get("hidden_size", 768), get("num_attention_heads", 12), get("mlp_ratio", 4)
        blocks, patch = get("num_hidden_layers", 12), get("patch_size", 14)
        if not all(type(size) is int and size > 0 for size in (width, heads, ratio, blocks, patch)) or width % LANES:
            return None
        return cls(width, heads, width * ratio, blocks, patch, float(get("layer_norm_eps", 1e-6)))


class _Workspace(NamedTuple):
    memory: Array
    state: State
    scratches: list[Scratch]


class Dinov2:
    """Maps an image to its class token and, if wanted, the mean of the patch tokens that enter the last block."""

    pass_size = 1
    side_by_side = True

    def __init__(self, folder: Path, name: str, architecture: Architecture, inputs: Inputs, method: Method) -> None:
        width, heads, hidden, blocks, self._patch, epsilon = architecture
        self._grid = inputs.height // self._patch, inputs.width // self._patch
        self._shape = Shape(1 + math.prod(self._grid), width, heads, round_up(width // heads, LANES), blocks, epsilon)
        self._channels, self._has_mean = len(inputs.offset), method.patches > 0
        self._patch_values = round_up(self._patch**2 * self._channels, LANES)

        self._idle: deque[_Workspace] = deque()  # fresh memory would cost a page fault for every 4 KB
        try:
            tensors = _read_tensors(folder, name)
            matrix, bias = self._patch_embedding(tensors, inputs)
            self._positions = self._position_embeddings(tensors, bias)
            self._final_norm = [values.reshape(width) for values in _affine(tensors, "layernorm")]
            inner, arena = heads * self._shape.head_width, Arena()
            layers = [arena.linear(self._patch_values, width, False)]
            for block in range(blocks):
                _affine(tensors, f"encoder.layer.{block}.norm1")  # before room is made for it
                sizes = (width, 3 * inner), (inner, width), (width, hidden), (hidden, width)
                layers += [arena.linear(*size, method.int8) for size in sizes]
            self._layers, self._weights = np.array(layers), arena.allocate()
            parameters = chain([(matrix, np.zeros(width))], self._block_layers(tensors))
            for layer, (matrix, bias) in zip(layers, parameters, strict=True):
                pack(matrix, bias, layer, self._weights)
        except KeyError as error:
            raise UnsupportedError(f"{name!r} lacks some of its weights, such as {error.args[0]}.") from error
        except (ValueError, safetensors.SafetensorError) as error:
            raise UnsupportedError(f"nearvote can't load the weights of {name!r}: {error}") from error
        self._widest = max(layer.inputs for layer in layers)

    def embed(self, images: Array, threads: int) -> list[Array]:
        """Map (1, height, width, channels) pixels to (1, width) tokens."""
        (rows, columns), side, shape = self._grid, self._patch, self._shape
        threads = max(1, min(threads, _MOST_THREADS, shape.tokens // _LEAST_SHARE))
        memory, state, scratches = workspace = self._workspace(threads)

        patches = view(memory, state.odd.rows, shape.tokens, self._patch_values)
        values = side * side * self._channels
        patches[0], patches[:, values:] = 0, 0  # the class token has no pixels
        cut = images[0, : rows * side, : columns * side].reshape(rows, side, columns, side, -1).swapaxes(1, 2)
        patches[1:, :values].reshape(rows, columns, side, side, self._channels, copy=False)[:] = cut
        tokens = view(memory, state.tokens, shape.tokens, shape.width)
        tokens[:] = self._positions

        run = partial(run_stages, memory, self._weights, self._layers, shape, state)

        def run_share(stage: int, part: slice) -> None:
            run((stage, stage + 1), (part.start, threads), scratches[part.start])

        shared = shape.blocks if threads > 1 else 0  # alone, one call does it all and never waits for the GIL
        for stage in range(shared):
            run_parts(partial(run_share, stage), threads, 1, threads)
        run((shared, shape.blocks + 1), (0, 1), scratches[0])

        pooled = [self._pooled(part) for part in (tokens[:1], tokens[1:])[: 1 + self._has_mean]]
        self._idle.append(workspace)
        return pooled

    def _pooled(self, tokens: Array) -> Array:
        """The mean of tokens after the final norm. BLAS is avoided, since its order of additions varies."""
        centred = tokens - tokens.mean(axis=1, keepdims=True)
        centred /= np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + self._shape.epsilon)
        gain, bias = self._final_norm
        return np.asarray(centred.mean(axis=0, keepdims=True) * gain + bias)

    def _workspace(self, threads: int) -> _Workspace:
        with suppress(IndexError):
            if len((workspace := self._idle.pop()).scratches) >= threads:
                return workspace
        arena = Arena()
        state = arena.state(self._shape, self._patch_values)
        scratches = [arena.scratch(self._shape, self._widest) for _ in range(threads)]
        return _Workspace(arena.allocate(), state, scratches)

    def _patch_embedding(self, tensors: Mapping[str, Array], inputs: Inputs) -> tuple[Array, Array]:
        """A matrix and a bias that take pixels as they come, with the preprocessing folded in."""
        kernel, bias = _affine(tensors, "embeddings.patch_embeddings.projection")
        kernel = kernel.reshape(self._shape.width, self._channels, self._patch**2, 1)
        matrix = (kernel * np.array(inputs.matrix).T[:, None, :]).sum(axis=1).reshape(len(kernel), -1)
        bias = bias + (kernel.sum(axis=(2, 3), dtype=np.float64) * inputs.offset).sum(axis=1)
        return np.pad(matrix, ((0, 0), (0, self._patch_values - matrix.shape[1]))), bias

    def _position_embeddings(self, tensors: Mapping[str, Array], patch_bias: Array) -> Array:
        positions = tensors["embeddings.position_embeddings"].reshape(-1, self._shape.width)
        side = math.isqrt(len(positions) - 1)
        grid = resize(positions[1:].reshape(side, side, -1), *self._grid, antialias=False)
        class_token = tensors["embeddings.cls_token"].reshape(1, -1) + positions[0]
        return np.concatenate([class_token, grid.reshape(-1, self._shape.width) + patch_bias]).astype(np.float32)

    def _block_layers(self, tensors: Mapping[str, Array]) -> Iterator[tuple[Array, Array]]:
        """Each block's four matrices and biases, with the norms' gains and the layer scales folded in."""
        _, width, heads, head_width, blocks, _ = self._shape

        def widened(rows: Array) -> Array:  # each head to whole vectors
            by_head = rows.reshape(heads, width // heads, -1)
            padded = np.pad(by_head, ((0, 0), (0, head_width - width // heads), (0, 0)))
            return padded.reshape(-1, *rows.shape[1:])

        def after_norm(norm: str, matrix: Array, bias: Array) -> tuple[Array, Array]:
            gain, shift = _affine(tensors, norm)
            return matrix * gain, bias + (matrix * shift).sum(axis=1)

        def scaled(scale: str, matrix: Array, bias: Array) -> tuple[Array, Array]:
            return matrix * tensors[scale + ".lambda1"][:, None], bias * tensors[scale + ".lambda1"]

        for block in (f"encoder.layer.{number}." for number in range(blocks)):
            query, key, value = (
                _affine(tensors, block + "attention.attention." + x) for x in ("query", "key", "value")
            )
            to_base_two = 1.4426950408889634 / math.sqrt(width // heads)
            joined = (
                np.concatenate([widened(query[i] * to_base_two), widened(key[i]), widened(value[i])]) for i in (0, 1)
            )
            yield after_norm(block + "norm1", *joined)
            matrix, bias = _affine(tensors, block + "attention.output.dense")
            yield scaled(block + "layer_scale1", widened(matrix.T).T, bias)
            yield after_norm(block + "norm2", *_affine(tensors, block + "mlp.fc1"))
            yield scaled(block + "layer_scale2", *_affine(tensors, block + "mlp.fc2"))


def _affine(tensors: Mapping[str, Array], layer: str) -> tuple[Array, Array]:
    """A layer's weight and bias. Attention may be published without biases."""
    weight = tensors[layer + ".weight"]
    is_unbiased = ".attention.attention." in layer and layer + ".bias" not in tensors
    return weight, np.zeros(len(weight), np.float32) if is_unbiased else tensors[layer + ".bias"]


def _read_tensors(folder: Path, name: str) -> dict[str, Array]:
    """The float tensors as float32, by their names in a bare model. NumPy has no bfloat16, so the bytes are read."""
    tensors = {}
    for file in checkpoints.weight_files(folder, name):
        for key, tensor in safetensors.deserialize(file.read_bytes()):
            if tensor["dtype"] == "BF16":
                values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
            elif dtype := {"F16": "<f2", "F32": "<f4", "F64": "<f8"}.get(tensor["dtype"]):
                values = np.frombuffer(tensor["data"], dtype).astype(np.float32, copy=False)
            else:
                continue
            tensors[key.removeprefix("dinov2.")] = values.reshape(tensor["shape"])
    return tensors
