"""Feature extractors beside scikit-image's `hog`.

python -m benchmarks.features
"""

from functools import partial

import numpy as np
from PIL import Image

from benchmarks.harness import Table, data_dir, in_turn
from nearvote.contract import Array
from nearvote.datasets import load
from nearvote.features import create_extractor
from nearvote.runtime import cpu_budget

CIFAR = "cifar-10-batches-py"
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


if __name__ == "__main__":
    gradients()
