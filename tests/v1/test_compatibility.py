"""Programs built on the .proto of release 0.1.0, on either side."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory

from nearvote.client import Client
from nearvote.contract import UnsupportedError, wire
from nearvote.index import Index
from nearvote.server import running
from nearvote.v1 import classifier_pb2 as pb
from tests.server.support import LABELS, REFERENCES, connection, encoded


@pytest.fixture(scope="module")
def old_file(tmp_path_factory):
    out, here = tmp_path_factory.mktemp("old") / "set", Path(__file__).parent
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{here}", f"-o{out}", "classifier-0.1.0.proto"]
    subprocess.run(command, check=True)
    return descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file[0]


@pytest.fixture(scope="module")
def old(old_file):
    return {name.rpartition(".")[2]: kind for name, kind in message_factory.GetMessages([old_file]).items()}


@pytest.fixture(scope="module")
def index():
    return Index.build(REFERENCES, LABELS, names=[f"n{row}" for row in range(300)])


@pytest.fixture(scope="module")
def channel(index):
    with running({"a": index}) as server, connection(server.address) as channel:
        yield channel


def test_every_old_field_value_and_method_is_as_it_was(old_file):
    new = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)

    def facts(file):
        for message in file.message_type:
            yield from ((message.name, f.name, f.number, f.type, f.label, f.type_name) for f in message.field)
        yield from ((enum.name, value.name, value.number) for enum in file.enum_type for value in enum.value)
        yield from (method.SerializeToString() for method in file.service[0].method)

    assert len(was := set(facts(old_file))) > 80
    assert was <= set(facts(new))


def test_an_old_caller(old, index, channel):
    def method(name, form, reply):
        return getattr(channel, form)(f"/{wire.SERVICE}/{name}", lambda m: m.SerializeToString(), old[reply].FromString)

    expected, tensor = (
        index.classify(REFERENCES[:2], 3),
        {"data": REFERENCES[:2].tobytes(), "shape": [2, 8, 8], "type": 1},
    )
    asked = old["ClassifyRequest"](tensor=tensor, options={"k": 3}, classes_unless_version="")
    classify = method("Classify", "unary_unary", "ClassifyResponse")
    reply = classify(asked, metadata=[("nearvote-request-bytes", "200")], compression=grpc.Compression.Gzip)
    assert (reply.labels.integers, reply.classes.integers) == (expected.labels.tolist(), list(range(7)))
    assert reply.neighbors.names == expected.neighbors.names.ravel().tolist()
    asked.classes_unless_version = reply.version
    assert not classify(asked).HasField("classes")

    parts = [old["SearchRequest"](images=[encoded(REFERENCES[row])], continued=row < 2) for row in range(3)]
    replies = method("SearchStream", "stream_stream", "SearchResponse")(iter(parts))
    assert [reply.neighbors.ids[0] for reply in replies] == [0, 1, 2]
    described = method("Describe", "unary_unary", "DescribeResponse")(old["DescribeRequest"]())
    assert (described.indexes[0].count, described.limits.k) == (300, 4096)


@contextmanager
def old_server(old, channel):
    """Offers only the old methods, and drops every field that it does not know, on the way to a real server."""

    def known(name, message):
        parsed = old[name].FromString(message)
        parsed.DiscardUnknownFields()
        return parsed.SerializeToString()

    def relay(name):
        call = channel.unary_unary(f"/{wire.SERVICE}/{name}")
        return grpc.unary_unary_rpc_method_handler(
            lambda message, _: known(f"{name}Response", call(known(f"{name}Request", message)))
        )

    with ThreadPoolExecutor(2) as threads:
        methods = {name: relay(name) for name in ("Classify", "Search", "Describe")}
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def test_a_new_client_reads_from_an_old_server_and_says_what_it_lacks(old, index, channel):
    with old_server(old, channel) as address, Client(address) as client:
        for image in REFERENCES[:20]:
            assert np.array_equal(client.classify(image).probabilities, index.classify(image).probabilities)
        with pytest.raises(UnsupportedError, match="no confidence"):
            client.classify(REFERENCES[0]).top(2)
        for _ in range(3):  # it would ignore the filter, and answer from every reference
            with pytest.raises(UnsupportedError, match="no filters"):
                client.search(REFERENCES[0], classes=[1])
            with pytest.raises(UnsupportedError, match="an older one"):
                client.add(REFERENCES[0], 1)
