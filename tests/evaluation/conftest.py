import pytest

from nearvote.datasets import load_sample
from tests.evaluation.support import brief_timing  # noqa: F401


@pytest.fixture(scope="session")
def clothes():
    """The demo's sample: its training and its test split."""
    return load_sample(), load_sample("test")
