import pytest

from tests.store import scenarios


@pytest.fixture(autouse=True)
def no_failed_compaction(caplog):
    """A compaction in the background only logs its failure."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if "compaction failed" in record.msg]


@pytest.fixture
def folder(tmp_path):
    """An index of the ids below 40 but for 1, whose removal is in its log."""
    return scenarios.prepare("changes", tmp_path / "index")


@pytest.fixture
def in_the_foreground():
    with scenarios.in_the_foreground():
        yield
