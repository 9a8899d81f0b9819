import pytest

from nearvote.datasets import downloads


@pytest.fixture(autouse=True)
def _no_publishers(monkeypatch):
    """No slip in a test can reach a publisher."""
    for name in list(downloads.PUBLISHED):
        monkeypatch.setitem(downloads.PUBLISHED, name, downloads.Published("", {}))
