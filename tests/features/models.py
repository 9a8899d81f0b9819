"""Tiny random models, saved as the Hub's are laid out."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("nearvote.features.encoders.torch_network")  # mends a torchvision that would break transformers

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
MEAN, DEVIATION = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25])
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_VISION = {**TINY, "image_size": 16, "patch_size": 4}


def saved(folder, model, size=(16, 16), **processor):
    model.eval().save_pretrained(folder)
    settings = {"size": dict(zip(("height", "width"), size, strict=True)), "do_center_crop": False}
    settings |= {"image_mean": MEAN.tolist(), "image_std": DEVIATION.tolist(), **processor}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def dinov2(architecture=transformers.Dinov2Model, **config):
    """A model in which every parameter matters: a new one's biases are all 0, and its gains 1."""
    torch.manual_seed(0)
    model = architecture(transformers.Dinov2Config(**TINY_VISION | config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    return model.eval()


def normalized(images, size=None):
    """What the model should be fed, by torch."""
    pixels = torch.tensor((images / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).float()
    shrinks = size is not None and (images.shape[1] > size[0] or images.shape[2] > size[1])
    return torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=shrinks) if size else pixels


def unit(vectors):
    vectors = np.asarray(vectors.detach() if torch.is_tensor(vectors) else vectors)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def as_released(extractor):
    """The settings that release 0.1.0 stored for this model."""
    settings = extractor.settings()
    return {key: settings[key] for key in ("name", "folder", "revision", "fingerprint", "preferred_size")}
