from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from nearvote.server import running
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import Gate, connection, metric, small_index, wait_for


@pytest.fixture
def start(monkeypatch):
    """Starts a server whose engine waits at a gate, so that nothing depends on timing."""
    with ExitStack() as stack:

        def start(holds=lambda queries: True, stage="ask", indexes=None, **options):
            gate, index = Gate(monkeypatch, holds, stage), small_index()
            server = stack.enter_context(running(indexes or {"held": index}, metrics_port=0, **options))
            stack.callback(gate.open)

            def channel():
                return stack.enter_context(connection(server.address))

            def caller():
                return ClassifierStub(channel())

            def queued(calls):
                wait_for(lambda: metric(server, "nearvote_queued_calls") == calls)

            def send(*requests, queued_then, timeout=30, by=None):
                calls = [(by or stub).Classify.future(one, timeout=timeout) for one in requests]
                queued(queued_then)
                wait_for(lambda: gate.batches)
                return calls

            stub = caller()
            return SimpleNamespace(
                index=index,
                gate=gate,
                server=server,
                stub=stub,
                channel=channel,
                caller=caller,
                send=send,
                queued=queued,
            )

        yield start
