import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "nearvote",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("nearvote")
os.environ["NEARVOTE_CACHE_EMBEDDINGS"] = "0"  # commands would fill the user's own cache folder


@pytest.fixture(scope="session")
def data_dir():
    """The folder of the full data sets. A test that asks for it is skipped without one."""
    if not os.environ.get("NEARVOTE_DATA"):
        pytest.skip("NEARVOTE_DATA names no folder of data sets")
    return Path(os.environ["NEARVOTE_DATA"])
