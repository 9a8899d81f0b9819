"""Labels for a user's files, a batch at a time, so that memory does not grow with their pixels."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nearvote.contract import Array, Classifier, InvalidInputError, Neighbors, Votes
from nearvote.datasets import find_pictures
from nearvote.evaluation.answers import winning_share
from nearvote.images import Pictures
from nearvote.runtime import step

_log = logging.getLogger("nearvote")

_BATCH = 512


@dataclass(frozen=True)
class Neighbor:
    """A reference behind a vote."""

    id: int
    name: str | None
    label: int | str
    distance: float
    attributes: dict[str, int | str]  # those that it has


@dataclass(frozen=True)
class Guess:
    """One of an input's likeliest labels, and its calibrated chance."""

    label: int | str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    """One input's vote."""

    input: str
    label: int | str
    probability: float  # the label's share of the vote
    known: bool
    neighbors: list[Neighbor]
    confidence: float
    top: list[Guess]


def label_files(
    classifier: Classifier, paths: Sequence[Path], *, skip_bad: bool = False, top: int = 1, **options: Any
) -> list[Prediction]:
    """Classify pictures, the pictures below folders, and the images or vectors in `.npy` files."""
    files = find_pictures(paths)
    predictions: list[Prediction] = []
    with step("Classifying", len(files)) as advance:
        for is_array, group in groupby(files, lambda file: file.suffix.lower() == ".npy"):
            run, size = list(group), 1 if is_array else _BATCH
            for start in range(0, len(run), size):
                batch = run[start : start + size]
                if is_array:
                    predictions += _label_array(classifier, batch[0], top, options)
                else:
                    predictions += _label_pictures(classifier, batch, skip_bad, top, options)
                advance(len(batch))
    if not predictions:
        raise InvalidInputError(f"There is no readable picture in {', '.join(map(str, paths[:3]))}.")
    return predictions


def _label_pictures(
    classifier: Classifier, files: list[Path], skip_bad: bool, top: int, options: Any
) -> Iterator[Prediction]:
    try:
        votes = classifier.classify(files, **options)
    except InvalidInputError:
        # A server knows the files only as rows, and names only the first few. Reading them here tells all the bad ones.
        pictures = Pictures.of(files)
        if not (failures := pictures.failures(None)):
            raise
        if not skip_bad:
            raise replace(pictures, remedy="--skip-bad leaves such files out.").error(failures) from None
        _log.warning("%s", replace(pictures, remedy="Going on with the rest.").error(failures))
        files = [file for row, file in enumerate(files) if row not in failures]
        votes = classifier.classify(files, **options)
    return _predictions(list(map(str, files)), votes, top)


def _label_array(classifier: Classifier, file: Path, top: int, options: Any) -> Iterator[Prediction]:
    try:
        array: Array = np.lib.format.open_memmap(file, "r")
    except ValueError as error:
        raise InvalidInputError(f"Can't read {file} as an array of numbers: {error}.") from error
    votes = classifier.classify(array, **options)
    return _predictions([f"{file}[{row}]" for row in range(len(votes.labels))], votes, top)


def _predictions(inputs: list[str], votes: Votes, top: int) -> Iterator[Prediction]:
    columns = votes.labels.tolist(), winning_share(votes).tolist(), votes.known.tolist()
    labels, chances = votes.top(top)
    guesses = (list(map(Guess, *row)) for row in zip(labels.tolist(), chances.tolist(), strict=True))
    return map(Prediction, inputs, *columns, _neighbors(votes.neighbors), chances[:, 0].tolist(), guesses)


def _neighbors(found: Neighbors) -> Iterator[list[Neighbor]]:
    names = np.full(found.ids.shape, None) if found.names is None else found.names
    columns = found.ids.tolist(), names.tolist(), found.labels.tolist(), found.distances.tolist()
    for query, row in enumerate(zip(*columns, strict=True)):
        held = [{name: values[query, rank] for name, values in found.attributes.items()} for rank in range(len(row[0]))]
        yield list(map(Neighbor, *row, [{k: v for k, v in one.items() if v is not None} for one in held]))
