import shlex
from typing import NamedTuple

import pytest

from nearvote.cli import main
from nearvote.datasets import load_sample
from tests.evaluation.support import brief_timing, save_pictures  # noqa: F401


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def nearvote(capsys, tmp_path, monkeypatch, brief_timing):  # noqa: F811
    """Runs a command line in a fresh folder. It must succeed, unless `fails` gives a part of its message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEARVOTE_TOKEN", raising=False)

    def run(line, fails=None):
        outcome = Outcome(main(shlex.split(line)), *capsys.readouterr())
        if fails is None:
            assert outcome.status == 0, outcome.err
        else:
            message = outcome.err[outcome.err.index("Error: ") :]
            assert outcome.status in (1, 2)
            assert fails in message
            assert len(message.splitlines()) <= 2
            assert not outcome.out
        return outcome

    return run


@pytest.fixture(scope="session")
def sample():
    return load_sample()


@pytest.fixture
def shop(nearvote, sample, tmp_path):
    """`photos`, with 10 pictures in each of three classes, and their index `shop`. Returns the files, by id."""
    rows = [row for label in ("Bag", "Sneaker", "Trouser") for row in (sample.labels == label).nonzero()[0][:10]]
    files = save_pictures(tmp_path / "photos", sample.images[rows], sample.labels[rows])
    nearvote("build photos --out shop")
    return [file.relative_to(tmp_path) for file in files]
