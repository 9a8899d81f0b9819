"""What the tests of evaluation, of the command line and of the docs share."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from nearvote.evaluation import timing


@pytest.fixture(scope="module")
def brief_timing():
    """The passes that only steady a figure need not take their full time here."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LATENCY_SECONDS", "LOAD_SECONDS", "STEADY_SECONDS"):
            patch.setattr(timing, name, 0.01)
        yield


def save_pictures(folder, images, labels):
    """Write a folder for each class, numbered from 001.png, and return the files."""
    seen, files = Counter(), []
    for image, label in zip(images, labels, strict=True):
        seen[label] += 1
        files.append(folder / str(label) / f"{seen[label]:03}.png")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(files[-1])
    return files


def plurality(labels):
    """Each row's commonest label and, among equals, the one that comes first: the default vote."""
    return np.array([Counter(row).most_common(1)[0][0] for row in labels.tolist()])
