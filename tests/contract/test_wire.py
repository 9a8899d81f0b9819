import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from nearvote import contract
from nearvote.contract import Form, InvalidInputError, LimitError, NearvoteError, as_rows, wire
from nearvote.v1 import classifier_pb2 as pb

ERRORS = [kind for kind in vars(contract).values() if isinstance(kind, type) and issubclass(kind, NearvoteError)]
REAL = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()


@given(arrays.arrays(REAL, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)))
def test_any_real_array_survives_in_any_byte_order_and_layout(array):
    request = pb.SearchRequest()
    wire.encode_tensor(array.T, request.tensor)
    arrived = wire.decode_queries(pb.SearchRequest.FromString(request.SerializeToString()))
    assert arrived.dtype.name == array.dtype.name
    assert np.array_equal(arrived, array.T, equal_nan=True)


def test_values_are_little_endian_whatever_they_were():
    tensor = pb.Tensor()
    wire.encode_tensor(np.array([1, 2], ">u2"), tensor)
    assert (tensor.data, tensor.type) == (b"\1\0\2\0", pb.DATA_TYPE_UINT16)


def test_false_and_zero_are_overrides_and_none_is_not():
    options = {"k": np.int16(3), "balance": np.False_, "max_distance": 0, "ties": "lowest", "recall": None}
    arrived = wire.decode_options(wire.encode_options(options))
    assert arrived == {"k": 3, "balance": False, "max_distance": 0.0, "ties": "lowest"}


def over_the_wire(error):
    code, message, metadata = wire.encode_error(error)
    return wire.decode_error(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*metadata), message), "")


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_keeps_its_class_and_text(kind):
    arrived = over_the_wire(kind("100% 猫"))
    assert (type(arrived), str(arrived)) == (kind, "100% 猫")


def test_long_error_text_is_cut_between_characters():
    text = str(over_the_wire(InvalidInputError("x" + "猫" * 10_000)))
    assert 1000 < len(text.encode()) < 2000
    assert set(text) == {"x", "猫"}


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((4, 6), 1),
        ((24,), 1),
        ((4, 6, 1), 1),
        ((1, 4, 6), 1),
        ((7, 4, 6), 7),
        ((7, 24), 7),
        ((7, 1, 4, 6), 7),
        ((8, 12, 3), 1),
        ((3, 8, 12), 1),
        ((7, 3, 8, 12), 7),
        ((7, 8, 3), None),
        ((5, 6), None),
        ((), None),
    ],
)
def test_one_query_is_told_from_a_batch(shape, count):
    form = Form((4, 6), (8, 12, 3))
    if count is None:
        with pytest.raises(InvalidInputError, match="takes images of shape"):
            as_rows(np.zeros(shape), form)
    else:
        rows = as_rows(np.zeros(shape), form)
        assert len(rows) == count
        assert as_rows(rows, form).shape == rows.shape


def test_rows_are_counted_from_the_whole_batch_and_other_text_is_left_alone():
    error = LimitError.at({1: "row 7 is cut", 20: ""}, "Can't read {rows}. Narrow 5").within(100, {120: "b.png"}.get)
    assert (type(error), error.rows) == (LimitError, (101, 120))
    assert str(error) == "Can't read 2 images: row 101: row 7 is cut; b.png. Narrow 5"


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "127.0.0.1", "127.9.9.9", "::1", "[::1]"])
def test_loopback_hosts(host):
    assert wire.is_loopback(host)


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example", "127.0.0.1.example"])
def test_other_hosts(host):
    assert not wire.is_loopback(host)
