"""A client gives what the index gives: results and errors alike."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nearvote.client import Client
from nearvote.contract import LIMITS, InvalidInputError, LimitError, NearvoteError
from tests import oracle
from tests.server.support import REFERENCES, assert_same, metric, noise

GREY, COLOUR, LARGE = noise(3000, seed=5), noise(3000, (12, 10, 3), seed=6), noise(2000, (16, 16, 3), seed=7)
VECTORS = np.random.default_rng(8).normal(size=(400, 6))


def with_value(images, row, value):
    images = images.astype(np.float32)
    images[row] = value
    return images


QUERIES = {
    "one image": ("grey", GREY[0]),
    "one flattened": ("grey", GREY[0].ravel()),
    "a batch of one": ("grey", GREY[:1]),
    "a list of arrays": ("grey", list(GREY[:3])),
    "nested lists": ("grey", GREY[:2].tolist()),
    "strided": ("grey", GREY[::-3, ::-1]),
    "fractions": ("grey", GREY[:40] * 0.9 + 0.3),
    "big-endian": ("grey", GREY[:5].astype(">f4")),
    "none": ("grey", GREY[:0]),
    "an empty list": ("grey", []),
    "none, with names and words": ("colour", COLOUR[:0]),
    "one in colour": ("colour", COLOUR[0]),
    "channels first": ("colour", COLOUR[0].transpose(2, 0, 1)),
    "several parts": ("colour", COLOUR),
    "several parts, channels first": ("colour", COLOUR.transpose(0, 3, 1, 2)),
    "one vector": ("vectors", VECTORS[0]),
    "vectors": ("vectors", VECTORS),
    "one as the references came": ("shrunk", LARGE[0]),
    "many as the references came": ("shrunk", LARGE),
    "as the references are kept": ("shrunk", GREY[:20]),
}


@pytest.mark.parametrize(("name", "queries"), QUERIES.values(), ids=QUERIES)
def test_every_form_of_query(connect, server, indexes, name, queries):
    client = connect(server.address, name)
    assert_same(client.classify(queries), indexes[name].classify(queries))
    assert_same(client.search(queries, 4), indexes[name].search(queries, 4))


@pytest.fixture(scope="module")
def vectors_client(server):
    with Client(server.address, "vectors") as client:
        yield client


@given(
    options=st.fixed_dictionaries(
        {},
        optional={
            "k": st.none() | st.integers(1, 300),
            "weights": st.sampled_from([None, "uniform", "distance", "softmax"]),
            "ties": st.sampled_from([None, "nearest", "lowest"]),
            "balance": st.none() | st.booleans(),
            "recall": st.sampled_from([None, 0.9, 1]),
            "max_distance": st.none() | st.floats(0, 0.3) | st.just(np.inf),
        },
    ),
    count=st.integers(1, 400),
)
def test_every_override(vectors_client, indexes, options, count):
    queries = VECTORS[:count]
    assert_same(vectors_client.classify(queries, **options), indexes["vectors"].classify(queries, **options))


def test_unknown_images_are_marked(vectors_client):
    assert 0.1 < vectors_client.classify(VECTORS).known.mean() < 0.9
    assert vectors_client.classify(VECTORS, max_distance=np.inf).known.all()


def test_answers_are_brute_force(connect, server):
    found = connect(server.address, "grey").search(GREY[:300], 300)
    ids, distances = oracle.nearest(REFERENCES, GREY[:300], 300, "l2")
    assert np.array_equal(found.ids, ids)
    assert np.allclose(found.distances, distances, rtol=1e-15)


def test_descriptions(connect, server, indexes):
    assert connect(server.address).indexes() == {name: index.info() for name, index in indexes.items()}
    assert connect(server.address, "colour").info() == indexes["colour"].info()


@pytest.mark.parametrize(
    ("queries", "k"),
    [(np.tile(GREY, (24, 1, 1)), 1), (np.tile(GREY, (2, 1, 1)), 200)],
    ids=["past 4 MiB and the most queries", "a reply past 4 MiB and the most neighbours"],
)
def test_a_batch_past_the_limits_is_split(connect, server, indexes, queries, k):
    assert len(queries) > LIMITS.queries or len(queries) * k > LIMITS.neighbors
    before = metric(server, "nearvote_calls_total", method="SearchStream")
    assert_same(connect(server.address, "grey").search(queries, k), indexes["grey"].search(queries, k))
    assert metric(server, "nearvote_calls_total", method="SearchStream") > before + 3


MISTAKES = {
    "k above the count": ("grey", GREY[0], {"k": 301}),
    "k above the limit too": ("grey", GREY, {"k": 10**6}),
    "k zero": ("grey", GREY, {"k": 0}),
    "k negative": ("grey", GREY[0], {"k": -1}),
    "k a fraction": ("grey", GREY[0], {"k": 2.5}),
    "k a flag": ("grey", GREY[0], {"k": True}),
    "weights": ("grey", GREY[0], {"weights": "heavy"}),
    "softmax": ("grey", GREY[0], {"weights": "softmax"}),
    "balance": ("grey", GREY[0], {"balance": "yes"}),
    "recall": ("grey", GREY[0], {"recall": 2.0}),
    "recall NaN": ("grey", GREY[0], {"recall": float("nan")}),
    "nprobe": ("grey", GREY[0], {"nprobe": 2}),
    "shape of one": ("grey", COLOUR[0], {}),
    "shape of many": ("grey", COLOUR, {}),
    "flattened colour": ("colour", COLOUR.reshape(3000, -1), {}),
    "a number": ("grey", 5, {}),
    "ragged": ("grey", [[1, 2], [3]], {}),
    "complex": ("grey", GREY[0].astype(complex), {}),
    "mixed": ("grey", [GREY[0], b"bytes"], {}),
    "NaN in a late part": ("colour", with_value(COLOUR, 2900, np.nan), {}),
    "scale in a late part": ("colour", with_value(COLOUR, 1234, 0.5), {}),
    "infinity in a vector": ("vectors", with_value(VECTORS, 399, np.inf), {}),
    "a picture for vectors": ("vectors", Image.new("L", (6, 1)), {}),
    "no picture": ("grey", b"plain text", {}),
    "no file": ("grey", "no/such/file.png", {}),
}


@pytest.mark.parametrize(("name", "queries", "options"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gives_the_same_error(connect, server, indexes, name, queries, options):
    with pytest.raises(NearvoteError) as expected:
        indexes[name].classify(queries, **options)
    with pytest.raises(NearvoteError) as got:
        connect(server.address, name).classify(queries, **options)
    assert (got.type, str(got.value)) == (expected.type, str(expected.value))


def test_the_cause_arrives_though_parts_are_still_being_sent(connect, server):
    client, queries = connect(server.address, "grey"), np.tile(GREY, (4, 1, 1))
    for _ in range(50):
        with pytest.raises(InvalidInputError, match="only 300 references"):
            client.classify(queries, 5000)


def test_an_unknown_option_is_named(connect, server):
    with pytest.raises(InvalidInputError, match="no option 'weigths'"):
        connect(server.address, "grey").classify(GREY[0], weigths="uniform")
    with pytest.raises(InvalidInputError, match="no option 'ties'"):
        connect(server.address, "grey").search(GREY[0], ties="lowest")


def test_what_no_request_can_hold_is_refused_before_it_is_sent(connect, server):
    client = connect(server.address, "grey")
    with pytest.raises(LimitError, match=r"row 1.*limit"):
        client.classify([Image.new("L", (8, 8)), bytes(LIMITS.message_bytes)])
    with pytest.raises(InvalidInputError, match=r"\(8, 8\).*\(9000, 9000\)"):
        client.classify(np.zeros((9000, 9000), np.uint8))


def test_a_stream_answers_each_item_in_order(connect, server, indexes):
    items = [*COLOUR[:100], COLOUR, COLOUR[:0], Image.fromarray(COLOUR[7]), COLOUR[:2]]
    results = list(connect(server.address, "colour").classify_stream(iter(items), 3, weights="distance"))
    for votes, item in zip(results, items, strict=True):
        assert_same(votes, indexes["colour"].classify(item, 3, weights="distance"))


def test_a_path_is_no_stream(connect, server):
    with pytest.raises(InvalidInputError, match="For one image, use classify"):
        list(connect(server.address, "grey").classify_stream("photo.jpg"))


@pytest.mark.parametrize(
    ("last", "error"), [(lambda: GREY[0, :3], InvalidInputError), (lambda: 1 / 0, ArithmeticError)]
)
def test_a_stream_gives_its_earlier_answers_before_an_error(connect, server, last, error):
    def items():
        yield from GREY[:5]
        yield last()

    results = connect(server.address, "grey").classify_stream(items())
    assert len([next(results) for _ in range(5)]) == 5
    with pytest.raises(error):
        next(results)
