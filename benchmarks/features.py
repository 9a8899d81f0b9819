"""Feature extractors beside scikit-image's `hog` and a plain transformers loop, and the accuracy that they give.

python -m benchmarks.features [gradients] [accuracy] [encoder] [encoder-accuracy]
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.harness import Table, data_dir, in_turn
from nearvote.contract import Array
from nearvote.datasets import load
from nearvote.features import create_extractor
from nearvote.index import Index
from nearvote.runtime import cpu_budget

CIFAR, ENCODER = "cifar-10-batches-py", "facebook/dinov2-small"
SETS = {"MNIST": True, "FashionMNIST": False, CIFAR: False}  # and whether to deskew


def hogs(images: Array, **options: object) -> None:
    """Run scikit-image's `hog` on each image."""
    from skimage.feature import hog

    for image in images:
        hog(image, channel_axis=-1 if image.ndim == 3 else None, **options)


def our_grid(images: Array) -> dict[str, object]:
    """The options that give `hog` as many cells and orientations as `gradients` has."""
    cell = max(4, images.shape[1] // 8)
    return {"orientations": 12, "pixels_per_cell": (cell, cell), "cells_per_block": (1, 1)}


def gradients() -> None:
    """Images a second. `hog` has one thread; it runs with its defaults and on our grid."""
    work = {name: (load(data_dir() / name, limit=1000).images, deskew) for name, deskew in SETS.items()}
    enlarged = [Image.fromarray(image).resize((224, 224)) for image in work[CIFAR][0][:50]]
    work["224x224 colour"] = np.stack(enlarged), False
    table = Table("Images", "nearvote", "1 thread", "hog, defaults", "hog, our grid", "1 thread / faster hog")
    for name, (images, deskew) in work.items():
        extractor = create_extractor("gradients", deskew=deskew)
        extractor(images[:1], 1)
        times = in_turn(
            {
                "all": partial(extractor, images, cpu_budget()),
                "one": partial(extractor, images, 1),
                "defaults": partial(hogs, images),
                "our grid": partial(hogs, images, **our_grid(images)),
            }
        )
        ratio = min(times["defaults"], times["our grid"]) / times["one"]
        table.add(name + ", deskewed" * deskew, *(len(images) / time for time in times.values()), ratio)


def accuracy() -> None:
    """Test accuracy at k=5, with pixels and with gradients."""
    table = Table("Data", "Test images", "pixels", "gradients")
    for name, deskew in SETS.items():
        train, test = load(data_dir() / name), load(data_dir() / name, "test")
        indexes = (
            Index.build(train.images, train.labels, **options)
            for options in ({}, {"features": "gradients", "deskew": deskew})
        )
        shares = [np.mean(index.classify(test.images, k=5).labels == test.labels) for index in indexes]
        table.add(name + ", deskewed" * deskew, len(test.labels), *(f"{share:.2%}" for share in shares))


def plain_loop(few: Array) -> tuple[str, Callable[[int, Array], None]]:
    """The name of a plain transformers loop and `loop(batch_size, images)`, in the faster precision on `few` images."""
    import torch
    from transformers import AutoModel

    from nearvote.features.network import choose_device

    device, _ = choose_device()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]

    @torch.inference_mode()
    def loop(model: torch.nn.Module, batch_size: int, images: Array) -> None:
        for batch in torch.tensor(images).permute(0, 3, 1, 2).split(batch_size):
            pixels = torch.nn.functional.interpolate(batch.to(device) / 255, 224, mode="bicubic")
            model(((pixels - mean) / deviation).to(model.dtype)).pooler_output.cpu()

    loops = {
        f"transformers, {dtype}": partial(loop, AutoModel.from_pretrained(ENCODER, dtype=dtype).to(device))
        for dtype in (torch.float32, torch.bfloat16)
    }
    trials = in_turn({name: partial(call, len(few), few) for name, call in loops.items()})
    best = min(trials, key=trials.__getitem__)
    return best, loops[best]


def encoder() -> None:
    """Images a second, beside a plain loop in the better precision and two batch sizes."""
    from nearvote.features.network import choose_device

    device, _ = choose_device()
    images = load(data_dir() / CIFAR, limit=32 if device.type == "cpu" else 2048).images
    few = images[: len(images) // 32]
    peer, loop = plain_loop(few)
    extractor = create_extractor(ENCODER)
    extractor(few, cpu_budget())
    calls = {"nearvote": partial(extractor, images, cpu_budget())}
    for batch_size in (len(images) // 8, len(images) // 2):
        calls[f"{peer}, batches of {batch_size}"] = partial(loop, batch_size, images)
    table = Table(ENCODER, f"Images a second ({device})")
    for name, time in in_turn(calls).items():
        table.add(name, len(images) / time)


def encoder_accuracy() -> None:
    """Test accuracy with the encoder's defaults. On a CPU this takes many minutes."""
    train, test = load(data_dir() / CIFAR, limit=5000), load(data_dir() / CIFAR, "test", limit=1000)
    votes = Index.build(train.images, train.labels, features=ENCODER).classify(test.images)
    Table("Data", "References", ENCODER).add(CIFAR, len(train.labels), f"{np.mean(votes.labels == test.labels):.1%}")


PARTS = {"gradients": gradients, "accuracy": accuracy, "encoder": encoder, "encoder-accuracy": encoder_accuracy}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all but encoder-accuracy")
    for part in parser.parse_args().parts or list(PARTS)[:-1]:
        PARTS[part]()
