"""Who may write, and writes as a caller in another language makes them."""

import queue

import numpy as np
import pytest

from nearvote.client import Client
from nearvote.contract import InvalidInputError, PermissionDeniedError, UnauthenticatedError
from nearvote.index import Index
from nearvote.server import ServerOptions, running
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import (
    REFERENCES,
    connection,
    metric,
    noise,
    png_header,
    refusal,
    request,
    small_index,
    tensor,
    wait_for,
)

NEW = noise(4, seed=1)
ADD = pb.WriteRequest(add={"tensor": tensor(NEW), "label": {"integer": 9}})


def reasons(server, token=None):
    """Of the same write, by each method that carries one."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with connection(server.address) as channel:
        stub, calls = ClassifierStub(channel), [pb.Calls(calls=[{"write": ADD}])]
        found = {
            refusal(stub.Write, ADD, metadata=metadata)[1],
            refusal(stub.WriteStream, iter([ADD]), metadata=metadata)[1],
        }
        if found == {"UNAUTHENTICATED"}:
            return found | {refusal(stub.Multiplex, iter(calls), metadata=metadata)[1]}
        return found | {next(stub.Multiplex(iter(calls), metadata=metadata)).replies[0].failure.reason}


def test_writes_are_off_unless_asked_for():
    index = small_index()
    with running({"a": index}) as server, Client(server.address) as client:
        assert reasons(server) == {"PERMISSION_DENIED"}
        with pytest.raises(PermissionDeniedError, match="--writable"):
            client.add(noise(9000), 1)
        assert client.info().count == len(index) == 300


@pytest.mark.parametrize(("token", "stranger"), [("read", "UNAUTHENTICATED"), (None, "PERMISSION_DENIED")])
def test_only_the_write_token_writes_and_it_reads_too(token, stranger):
    index = small_index()
    with running({"a": index}, writable=True, token=token, write_token="write") as server:
        assert (reasons(server), reasons(server, "wrong")) == ({stranger}, {stranger})
        assert (reasons(server, "read"), len(index)) == ({"PERMISSION_DENIED"}, 300)
        assert reasons(server, "write") == {""}
        with Client(server.address, token="write") as client:
            assert client.info().count == 312


def test_on_loopback_a_reader_may_write_unless_there_is_a_write_token():
    with running({"a": small_index()}, writable=True, token="read") as server, Client(server.address) as stranger:
        assert reasons(server, "read") == {""}
        with pytest.raises(UnauthenticatedError):
            stranger.remove([1])


def test_beyond_loopback_writes_need_a_token_of_their_own():
    """On the options alone, so that nothing listens."""
    guarded = {"host": "192.0.2.1", "tls_cert": "cert", "tls_key": "key", "token": "read"}
    wrong = {
        "--write-token-file": {"writable": True, "insecure": True},
        "must differ": {"writable": True, "write_token": "read\n"},
        "--writable too": {"write_token": "s3cret"},
    }
    for cause, options in wrong.items():
        with pytest.raises(InvalidInputError, match=cause):
            ServerOptions(**guarded, **options)
    assert "s3cret" not in repr(ServerOptions(**guarded, writable=True, write_token="s3cret"))


@pytest.fixture
def writable(tmp_path):
    small_index().save(tmp_path)
    with running({"a": tmp_path}, writable=True, metrics_port=0) as server, connection(server.address) as channel:
        yield server, ClassifierStub(channel)


def part(continued=True, images=NEW, **fields):
    return pb.WriteRequest(add={"tensor": tensor(images), "label": {"integer": 9}, **fields}, continued=continued)


def test_parts_become_one_change(writable, tmp_path):
    _, stub = writable
    each = [{"name": "a", "each": {"values": [{"integer": 1}, {}, {"string": "x"}, {}]}}]
    reply = stub.WriteStream(
        iter([part(attributes=each), part(False, attributes=[{"name": "b", "all": {"integer": 2}}])])
    )
    index = Index.open(tmp_path)
    assert (reply.ids, reply.count, reply.version) == (list(range(300, 308)), 308, index.version)
    told = {name: values.tolist() for name, values in index.attributes_of(reply.ids[:]).items()}
    assert told == {"a": [1, None, "x", *[None] * 5], "b": [*[None] * 4, *[2] * 4]}


WRONG = {
    "no last part": [part(), part()],
    "no part": [],
    "no change": [pb.WriteRequest()],
    "another type": [part(), part(False, NEW.astype(np.float32))],
    "another change": [part(), pb.WriteRequest(remove={"references": {"values": [{"integer": 1}]}})],
    "names in one part": [part(), part(False, names=list("abcd"))],
    "names that fit only in sum": [part(names=list("abc")), part(False, names=list("defgh"))],
    "a set in parts": [pb.WriteRequest(set={"reject": 0}, continued=True)] * 2,
    "two kinds of label": [part(False, labels={"integers": [1, 2, 3, 4]})],
    "an absent reference": [pb.WriteRequest(remove={"references": {"values": [{}]}})],
    "a rename of odd lengths": [pb.WriteRequest(rename={"old_labels": {"values": [{"integer": 1}]}})],
    "a stored filter": [pb.WriteRequest(set={"defaults": {"classes": {}}})],
    "a giant picture": [pb.WriteRequest(add={"images": [png_header(9000)], "label": {"integer": 1}})],
    "a giant part": [pb.WriteRequest(add={"images": [png_header(9000)], "label": {"integer": 1}}, continued=True)],
    "long shared values": [part(False, noise(20_000), attributes=[{"name": "a", "all": {"string": "x" * 4000}}])],
}


def test_what_is_wrong_changes_nothing(writable, tmp_path):
    server, stub = writable
    for name, parts in WRONG.items():
        assert refusal(stub.WriteStream, iter(parts))[0] == "INVALID_ARGUMENT", name
    parts = queue.Queue()
    parts.put(part())
    cancelled = stub.WriteStream.future(iter(parts.get, None))
    wait_for(lambda: metric(server, "nearvote_queued_bytes"))
    cancelled.cancel()
    parts.put(None)
    wait_for(lambda: not metric(server, "nearvote_queued_bytes"))
    assert len(Index.open(tmp_path)) == 300


def test_a_batch_keeps_its_version_through_a_write_and_classes_are_not_listed_again(writable):
    _, stub = writable
    parts, asked = queue.Queue(), request(NEW[0], k=1)
    replies = stub.ClassifyStream(iter(parts.get, None), timeout=30)

    def ask(continued, known):
        parts.put(
            pb.ClassifyRequest(tensor=asked.tensor, options={"k": 1}, continued=continued, classes_unless_version=known)
        )
        return next(replies)

    before = ask(True, "")
    written = stub.Write(pb.WriteRequest(add={"tensor": tensor(NEW[0]), "labels": {"integers": [0]}}))
    assert ask(False, "") == before
    after = ask(False, before.classes_tag)
    assert (after.version, after.neighbors.ids, after.HasField("classes")) == (written.version, [300], False)
    stub.Write(ADD)
    assert ask(False, before.classes_tag).classes.integers == [*range(7), 9]
    parts.put(None)


def test_a_hundred_thousand_classes_cost_no_table_of_probabilities(monkeypatch):
    references = noise(100_000, (4,))
    index = Index.build(references, np.arange(100_000), k=3)
    monkeypatch.setattr("nearvote.contract.shares.Shares.dense", lambda *_: pytest.fail("a dense table was made"))
    with running({"a": index}) as server, Client(server.address) as client:
        votes = client.classify(references[:3000])
        assert np.array_equal(votes.top(2)[0], index.classify(references[:3000]).top(2)[0])


def test_a_replaced_folder_takes_writes_again(writable, tmp_path):
    _, stub = writable
    Index.build(REFERENCES[:50], np.arange(50) % 2).save(tmp_path, force=True)
    wait_for(lambda: stub.Describe(pb.DescribeRequest()).indexes[0].count == 50)
    assert stub.Write(ADD).ids == [50, 51, 52, 53]
