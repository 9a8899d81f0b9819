"""The protocol as a caller in another language meets it."""

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import assume, given
from hypothesis import strategies as st

from nearvote.contract import LIMITS, UnavailableError
from nearvote.index import Index
from nearvote.server import running
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import (
    LABELS,
    REFERENCES,
    Gate,
    encoded,
    metric,
    noise,
    png_header,
    refusal,
    small_index,
    tensor,
)

POINTS = [[0, 0], [0, 1], [1, 0], [5, 5], [5, 6], [9, 9]]


@pytest.fixture(scope="module")
def server():
    indexes = {
        "grey": small_index(),
        "points": Index.build(POINTS, list("AAABBC"), names=list("uvwxyz"), metric="l1", k=3),
        "many": Index.build(noise(5000, (2,)), np.zeros(5000, int), kind="flat"),
    }
    with running(indexes, metrics_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return ClassifierStub(channel)


def assert_invalid(stub, **fields):
    """Every method refuses these fields, and the server goes on to answer."""
    for name, kind in (("Classify", pb.ClassifyRequest), ("Search", pb.SearchRequest)):
        request = kind(index="grey", **fields)
        assert refusal(getattr(stub, name), request)[0] == "INVALID_ARGUMENT"
        assert refusal(getattr(stub, f"{name}Stream"), iter([request]))[0] == "INVALID_ARGUMENT"
    assert stub.Search(pb.SearchRequest(index="grey", tensor=tensor(REFERENCES[9]))).neighbors.ids[0] == 9


def test_a_reply_in_full(stub):
    queries = tensor(np.array([[0, 0], [5, 4]], np.uint8))
    reply = stub.Classify(pb.ClassifyRequest(index="points", tensor=queries, options=pb.Options(max_distance=0.5)))
    sure, loser, winner = reply.shares.chances
    assert 0 < loser < winner < sure <= 1
    reply.shares.ClearField("chances")
    assert reply == pb.ClassifyResponse(
        version=stub.Describe(pb.DescribeRequest(index="points")).indexes[0].version,
        labels={"strings": ["A", "B"], "are_strings": True},
        known=[True, False],
        shares={
            "counts": [1, 2],
            "labels": {"strings": ["A", "A", "B"], "are_strings": True},
            "probabilities": [1, 1 / 3, 2 / 3],
        },
        neighbors={
            "k": 3,
            "ids": [0, 1, 2, 3, 4, 1],
            "distances": [0, 1, 1, 1, 2, 8],
            "labels": {"strings": list("AAABBA"), "are_strings": True},
            "names": list("uvwxyv"),
            "has_names": True,
        },
    )


def test_classes_are_listed_once_and_only_to_a_caller_that_lacks_them(stub):
    request = pb.ClassifyRequest(index="grey", tensor=tensor(noise(9000)), classes_unless_version="")
    reply = stub.Classify(request)
    assert (reply.classes.integers, len(reply.known)) == (list(range(7)), 9000)
    request.classes_unless_version = reply.version
    assert not stub.Classify(request).HasField("classes")


def test_encoded_images(stub):
    images = [encoded(REFERENCES[3]), encoded(REFERENCES[4], "BMP"), encoded(REFERENCES[5], "JPEG", quality=100)]
    reply = stub.Classify(pb.ClassifyRequest(index="grey", images=images, options=pb.Options(k=1)))
    assert reply.labels.integers == LABELS[3:6].tolist()


def test_a_path_in_a_request_is_never_opened(stub, tmp_path):
    (path := tmp_path / "image.png").write_bytes(encoded(REFERENCES[0]))
    assert_invalid(stub, images=[bytes(path)])
    small_index().save(tmp_path / "index")
    assert refusal(stub.Describe, pb.DescribeRequest(index=str(tmp_path / "index")))[:2] == ("NOT_FOUND", "NOT_FOUND")


SIDES = st.sampled_from([0, 1, 8, 64, -1, -8, 2**31, 2**32, 2**62, -(2**63)]) | st.integers(-(2**63), 2**63 - 1)


@given(shape=st.lists(SIDES, max_size=70), size=st.sampled_from([0, 1, 63, 64, 65, 128]))
def test_a_shape_that_does_not_fit(stub, shape, size):
    assume(not (size == 64 and set(shape) <= {1, 8, 64}) and not (size == 0 and shape[:1] == [0]))
    assert_invalid(stub, tensor=pb.Tensor(data=bytes(size), shape=shape, type=pb.DATA_TYPE_UINT8))


@pytest.mark.parametrize("shape", [(0, 2**62, 2**62), (2**40, 0), (2**40, 8, 0), (-8, -8), (0, -1)])
def test_a_shape_whose_product_misleads(stub, shape):
    size = 64 if shape == (-8, -8) else 0
    assert_invalid(stub, tensor=pb.Tensor(data=bytes(size), shape=shape, type=pb.DATA_TYPE_UINT8))


UNKNOWN = st.integers(12, 2**31 - 1) | st.integers(-(2**31), -1)
WRONG_OPTIONS = {
    "k": st.integers(-(2**63), 0) | st.integers(301, 2**63 - 1),
    "nprobe": st.integers(-(2**63), 2**63 - 1),
    "recall": st.floats().filter(lambda share: not 0 < share <= 1),
    "max_distance": st.floats().filter(lambda distance: not distance >= 0),
    "weights": UNKNOWN,
    "ties": UNKNOWN,
}


@given(st.one_of(st.fixed_dictionaries({name: values}) for name, values in WRONG_OPTIONS.items()))
def test_a_wrong_option(stub, options):
    assert_invalid(stub, tensor=tensor(REFERENCES[0]), options=options)


@given(UNKNOWN | st.just(0))
def test_an_unknown_type(stub, number):
    assert_invalid(stub, tensor=pb.Tensor(data=bytes(64), shape=(8, 8), type=number))


@given(st.sampled_from([np.nan, np.inf, -np.inf]), st.sampled_from(["f2", "f4", "f8"]), st.integers(0, 40 * 64 - 1))
def test_a_value_that_is_not_finite(stub, value, dtype, position):
    queries = REFERENCES[:40].astype(dtype)
    queries.flat[position] = value
    assert_invalid(stub, tensor=tensor(queries))


def test_both_kinds_of_query_or_neither(stub):
    assert_invalid(stub)
    assert_invalid(stub, tensor=tensor(REFERENCES[0]), images=[encoded(REFERENCES[0])])


@given(st.binary(max_size=40), st.sampled_from(["Classify", "Search"]))
def test_bytes_that_are_no_request(channel, garbage, method):
    message = pb.SearchRequest(index="grey").SerializeToString() + garbage + b"\x12\xff"
    call = channel.unary_unary(f"/nearvote.v1.Classifier/{method}")
    assert refusal(call, message)[:2] == ("INVALID_ARGUMENT", "INVALID_INPUT")


def test_limits_are_reported(stub):
    limits = stub.Describe(pb.DescribeRequest()).limits
    assert limits == pb.Limits(
        message_bytes=64 << 20,
        queries=65_536,
        k=4096,
        neighbors=1 << 20,
        pixels=1 << 31,
        picture_pixels=65_000_000,
        reply_bytes=128 << 20,
        entries=1 << 19,
    )


@pytest.mark.parametrize(("count", "k"), [(1, 4097), (65_537, 1), (257, 4096)])
def test_limits_are_enforced_before_any_work(server, stub, count, k):
    batches = metric(server, "nearvote_batch_size_count")
    request = pb.SearchRequest(index="many", tensor=tensor(noise(count, (2,))), options=pb.Options(k=k))
    assert refusal(stub.Search, request)[:2] == ("INVALID_ARGUMENT", "LIMIT_EXCEEDED")
    assert metric(server, "nearvote_batch_size_count") == batches


@pytest.mark.parametrize(
    ("side", "count", "cause"),
    [(20_000, 1, "20,000x20,000"), (15_800, 1, "limit of 65,000,000"), (8000, 34, "pixels in all")],
)
def test_decoded_size_is_bounded_from_the_headers(stub, side, count, cause):
    _, reason, text = refusal(stub.Classify, pb.ClassifyRequest(index="grey", images=[png_header(side)] * count))
    assert (reason, cause in text) == ("LIMIT_EXCEEDED", True)


def test_a_message_past_the_limit(stub):
    request = pb.ClassifyRequest(index="grey", images=[bytes(LIMITS.message_bytes)])
    assert refusal(stub.Classify, request)[0] == "RESOURCE_EXHAUSTED"


def test_long_error_text_always_arrives(stub):
    for _ in range(20):
        assert refusal(stub.Classify, pb.ClassifyRequest(index="猫" * 20_000, tensor=tensor(REFERENCES[0])))[:2] == (
            "NOT_FOUND",
            "NOT_FOUND",
        )


@pytest.mark.parametrize(("kind", "code"), [(OSError, "INTERNAL"), (UnavailableError, "UNAVAILABLE")])
def test_a_failure_inside_reaches_the_log_and_not_the_caller(caplog, monkeypatch, kind, code):
    def fail(_):
        raise kind("/srv/private/index")

    Gate(monkeypatch, fail)
    request = pb.ClassifyRequest(tensor=tensor(REFERENCES[0]))
    with running({"a": small_index()}) as server, grpc.insecure_channel(server.address) as channel:
        stub = ClassifierStub(channel)
        for got in (refusal(stub.Classify, request), refusal(stub.ClassifyStream, iter([request]))):
            assert got[:2] == (code, code)
            assert "private" not in got[2]
    assert "/srv/private/index" in caplog.text


def test_reflection(channel):
    requests = [{"list_services": ""}, {"file_containing_symbol": "nearvote.v1.Classifier"}]
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    listed, found = stub.ServerReflectionInfo(reflection_pb2.ServerReflectionRequest(**one) for one in requests)
    services = {service.name for service in listed.list_services_response.service}
    assert {"nearvote.v1.Classifier", "grpc.health.v1.Health"} <= services
    file = descriptor_pb2.FileDescriptorProto.FromString(found.file_descriptor_response.file_descriptor_proto[0])
    assert file.options.go_package
    assert file.options.java_package
