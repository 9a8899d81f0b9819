import pytest


@pytest.fixture(autouse=True)
def no_failed_compaction(caplog):
    """A compaction in the background only logs its failure."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if "compaction failed" in record.msg]
