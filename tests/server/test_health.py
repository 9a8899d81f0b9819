import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearvote.client import Client
from nearvote.contract import InvalidInputError, NotFoundError, UnavailableError
from nearvote.index import Index
from nearvote.server import running
from tests.server.support import LABELS, REFERENCES, health, metric, small_index, wait_for


def test_it_is_warm_before_it_is_healthy_and_early_calls_wait():
    warming, proceed = threading.Event(), threading.Event()

    class Slow(Index):
        def warm(self):
            warming.set()
            assert proceed.wait(30)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serving, address = running({"slow": Slow.build(REFERENCES, LABELS)}, port=port), f"127.0.0.1:{port}"
    with ThreadPoolExecutor() as pool, Client(address) as client:
        started = pool.submit(serving.__enter__)
        assert warming.wait(30)
        early = pool.submit(client.search, REFERENCES[4])
        names = ("", "nearvote.v1.Classifier", "liveness")
        assert [health(address, name) for name in names] == ["NOT_SERVING", "NOT_SERVING", "SERVING"]
        proceed.set()
        started.result()
        assert [health(address, name) for name in names] == ["SERVING"] * 3
        assert early.result().ids[0, 0] == 4
    serving.__exit__(None, None, None)


def test_health_follows_the_index():
    lost = threading.Event()

    class Losing(Index):
        def healthy(self):
            return not lost.is_set()

    with running({"whole": small_index(), "losing": Losing.build(REFERENCES, LABELS)}, health_port=0) as server:
        lost.set()
        wait_for(lambda: health(server.address) == health(server.health_address) == "NOT_SERVING")
        assert health(server.address, "liveness") == "SERVING"
        lost.clear()
        wait_for(lambda: health(server.address) == "SERVING")


@pytest.mark.parametrize("option", ["port", "health_port", "metrics_port"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_that_another_server_holds(option, host):
    indexes = {"a": small_index()}
    with running(indexes) as first:
        second = running(indexes, host=host, **{option: int(first.address.rpartition(":")[2])})
        with pytest.raises(UnavailableError, match=f"{first.address}: the port is in use"), second:
            pass


def test_what_can_not_be_served(tmp_path):
    with pytest.raises(NotFoundError, match="no index at"), running({"a": tmp_path}):
        pass
    for name in ("", "a/b", "a\nb"):
        with pytest.raises(InvalidInputError, match="name"), running({name: small_index()}):
            pass


def test_metrics_are_off_unless_asked_for_and_count_what_happened():
    index = small_index()
    with running({"a": index}) as server:
        assert server.metrics_address is None
    with running({"a": index}, metrics_port=0) as server, Client(server.address) as client:
        client.classify(REFERENCES[:3])
        client.search(REFERENCES[0])
        with pytest.raises(InvalidInputError):
            client.classify(REFERENCES[0], k=0)
        assert metric(server, "nearvote_calls_total", method="Classify") == 2
        assert metric(server, "nearvote_errors_total", reason="INVALID_INPUT") == 1
        assert metric(server, "nearvote_batch_size_sum") == 4
        assert metric(server, "nearvote_queue_seconds_count") == metric(server, "nearvote_search_seconds_count") == 2
        assert metric(server, "nearvote_index_info", index="a", version=index.version) == 1
