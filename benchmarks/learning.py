"""The learned metric and the confidence: test accuracy, calibration error, speed, and teaching from one photo.

python -m benchmarks.learning [accuracy] [speed] [photos] [teaching]
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.features import CIFAR, SETS
from benchmarks.harness import Table, data_dir, in_turn
from nearvote.contract import Array
from nearvote.datasets import Dataset, load
from nearvote.evaluation.reliability import calibration_error
from nearvote.features import caching_embeddings
from nearvote.index import Index

SCORES = ("Accuracy", "Top 3", "Calibration error", "The same at k=1")
RECIPES: dict[str, dict[str, Any]] = {"plain, no learning": {"effort": "plain", "learn": False}, "default": {}}
REJECT = 0.05


def scores(index: Index, test: Dataset) -> list[str]:
    """The cells under `SCORES`."""
    votes, lone = index.classify(test), index.classify(test, k=1)
    top = (votes.top(3)[0] == test.labels[:, None]).any(axis=1)
    errors = (calibration_error(some.confidence, some.labels == test.labels) for some in (votes, lone))
    return [f"{np.mean(votes.labels == test.labels):.2%}", f"{top.mean():.2%}", *(f"{error:.3f}" for error in errors)]


def accuracy() -> None:
    """With the defaults, and without learning."""
    table = Table("Data", "Features", "Learned", *SCORES)
    with np.load(data_dir() / "cifar10-dinov2.npz") as file:
        train, test = (Dataset(file[f"x_{split}"], file[f"y_{split}"].astype(int)) for split in ("train", "test"))
    for count in (200, 20_000):
        for learn in (False, True):
            index = Index.build(train[:count], metric="cosine", weights="softmax", k=20, learn=learn)
            table.add(f"CIFAR-10, {count:,} references", "embeddings", learn, *scores(index, test))
    for name, deskew in SETS.items():
        train, test = load(data_dir() / name), load(data_dir() / name, "test")
        gradients: dict[str, Any] = {"features": "gradients", "deskew": deskew}
        for options in ({}, gradients | {"learn": False}, gradients):
            index = Index.build(train, **options)
            table.add(name, index.info().features, index.info().learned, *scores(index, test))


def speed() -> None:
    """Images a second through `classify` on one thread, with `gradients`."""
    table = Table("Data", "Call", "Not learned", "Learned", "Ratio")

    def singly(index: Index, images: Array) -> None:
        for image in images:
            index.classify(image)

    for name, deskew in SETS.items():
        train, images = load(data_dir() / name), load(data_dir() / name, "test", limit=1000).images
        build = partial(Index.build, train, features="gradients", deskew=deskew, threads=1)
        indexes = {"plain": build(learn=False), "learned": build(learn=True)}
        for title, call in (("A batch", Index.classify), ("One image", singly)):
            times = in_turn({key: partial(call, index, images) for key, index in indexes.items()}, rounds=5)
            table.add(name, title, *(len(images) / time for time in times.values()), times["plain"] / times["learned"])


def grocery() -> tuple[Dataset, Dataset]:
    """The training and test photos, by product."""
    train, test = (load(data_dir() / "grocery", split, label_from="leaf") for split in ("train", "test"))
    return train, test


def photos() -> None:
    """Grocery, calibrated on its val split, and on look-alikes where the build is not given that."""
    table = Table("Recipe", "Calibrated on", *SCORES)
    train, test = grocery()
    with caching_embeddings(True):
        for recipe, options in RECIPES.items():
            for source, data in (("val", train), ("look-alikes", replace(train, validation=None))):
                table.add(recipe, source, *scores(Index.build(data, **options), test))


def teaching() -> None:
    """Products that an index knows only by their catalogue photo, and what `reject` flags.

    Each of three rounds leaves a third of the products out of the build. Their test photos are the unknown products,
    and are classified again once each one's catalogue photo has been added. CIFAR-10 stands for non-products.
    """
    table = Table(
        *("Recipe", "Only catalogue photos", "Added to shop photos"),
        *("Flagged: known products", "unknown products", "non-products"),
    )
    train, test = grocery()
    files = np.array(sorted((data_dir() / "grocery" / "iconic-images-and-descriptions").rglob("*.jpg")))
    products = np.array([file.parent.name for file in files])
    others = load(data_dir() / CIFAR, "test", limit=300).images
    with caching_embeddings(True):
        for recipe, options in RECIPES.items():
            alone = Index.build(files.tolist(), products, **options).classify(test).labels == test.labels
            taught, unknown = [], []
            for third in range(3):
                new = np.arange(len(files)) % 3 == third
                index = Index.build(train[~np.isin(train.labels, products[new])], reject=REJECT, **options)
                queries = test[np.isin(test.labels, products[new])]
                unknown.append(~index.classify(queries).known)
                index.add(files[new].tolist(), products[new])
                taught.append(index.classify(queries).labels == queries.labels)
            index = Index.build(train, reject=REJECT, **options)
            flagged = ~index.classify(test).known, np.concatenate(unknown), ~index.classify(others).known
            table.add(recipe, *(f"{flags.mean():.1%}" for flags in (alone, np.concatenate(taught), *flagged)))


PARTS = {"accuracy": accuracy, "speed": speed, "photos": photos, "teaching": teaching}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
