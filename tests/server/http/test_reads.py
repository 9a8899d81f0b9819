import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearvote.contract import InvalidInputError
from nearvote.index import Index
from nearvote.server import running
from nearvote.server.http import bodies
from nearvote.server.http.messages import Addition, Images
from tests.server.http.support import CLASSIFY, PICTURE, call, connected, form, head, receive, tensor, text
from tests.server.support import LABELS, REFERENCES, Gate, encoded, metric, noise, small_index, wait_for

QUERIES = noise(3, seed=1)
PICTURES = [encoded(query) for query in QUERIES]
WORDS = ["<b>&amp;", 'a,"b"\\', "007", "7", "æ/ø +%", "line\r\nbreak", "\u2028😀"]
ODD_NAME = "wörds & co"
VECTORS = np.random.default_rng(0).normal(size=(200, 20)).astype(np.float32)


@pytest.fixture(scope="module")
def indexes():
    names = [f"{WORDS[row % 7]}{row}" for row in range(300)]
    return {
        "small": small_index(),
        ODD_NAME: Index.build(REFERENCES, [WORDS[label] for label in LABELS], names=names),
        "vectors": Index.build(VECTORS, np.arange(200) % 3),
    }


@pytest.fixture(scope="module")
def server(indexes):
    with running(indexes, http_port=0, metrics_port=0) as server:
        yield server


def column(reply, field):
    return [[neighbor[field] for neighbor in result["neighbors"]] for result in reply.json["results"]]


@pytest.mark.parametrize(
    "body",
    [
        [("images", picture, "a.png") for picture in PICTURES],
        [("images", picture) for picture in PICTURES],
        {"images": list(map(text, PICTURES))},
        {"images": [f"data:image/png;base64,{text(picture)}" for picture in PICTURES]},
        {"images": [base64.encodebytes(picture).decode() for picture in PICTURES]},
        {"images": [base64.urlsafe_b64encode(picture).decode().rstrip("=") for picture in PICTURES]},
        {"vectors": QUERIES.reshape(3, -1).tolist()},
        b"\xef\xbb\xbf\r\n" + json.dumps({"vectors": QUERIES.reshape(3, -1).tolist()}, indent=2).encode(),
        tensor(QUERIES),
        tensor(QUERIES.astype(np.float32)),
    ],
    ids=range(10),
)
def test_every_form_of_body_gets_brute_forces_neighbours_and_the_indexs_vote(server, indexes, body):
    distances = np.linalg.norm((QUERIES[:, None] * 1.0 - REFERENCES).reshape(3, 300, -1), axis=2)
    nearest, votes = distances.argsort()[:, :4], indexes["small"].classify(QUERIES, 4)
    reply = call(server, "POST", f"{CLASSIFY}?k=4&top=2", body)
    assert reply.labels == votes.labels.tolist()
    assert column(reply, "id") == nearest.tolist()
    assert column(reply, "label") == LABELS[nearest].tolist()
    assert column(reply, "distance") == votes.neighbors.distances.tolist()
    assert reply.json["version"] == indexes["small"].version
    for result, confidence, *top in zip(reply.json["results"], votes.confidence, *votes.top(2), strict=True):
        assert list(result) == ["label", "confidence", "known", "top", "neighbors"]
        assert result["confidence"] == pytest.approx(confidence)
        assert [one["label"] for one in result["top"]] == top[0].tolist()
        assert [one["confidence"] for one in result["top"]] == pytest.approx(top[1])
    found = call(server, "POST", "/v1/indexes/small/search?k=4", body)
    assert found.json["results"] == [{"neighbors": result["neighbors"]} for result in reply.json["results"]]


@pytest.mark.parametrize(
    "kind", ["application/x-www-form-urlencoded", "image/jpeg", "application/json", "multipart/form-data", ""]
)
def test_a_picture_is_known_by_its_content(server, kind):
    assert column(call(server, "POST", f"{CLASSIFY}?k=1", PICTURE, content_type=kind), "id") == [[0]]


def test_options_reach_the_vote(server, indexes):
    queries = noise(60, seed=2)
    votes = indexes["small"].classify(queries, 6, weights="distance", ties="lowest", balance=True, max_distance=650)
    query = "k=6&weights=distance&ties=lowest&balance=True&max_distance=650&recall=1&timeout=30"
    reply = call(server, "POST", f"{CLASSIFY}?{query}", tensor(queries))
    assert reply.labels == votes.labels.tolist() != indexes["small"].classify(queries).labels.tolist()
    assert [result["known"] for result in reply.json["results"]] == votes.known.tolist()
    assert 0 < votes.known.sum() < 60


def test_users_text_comes_back_as_it_is(server):
    reply = call(server, "POST", f"/v1/indexes/{quote(ODD_NAME)}/classify?k=1", tensor(REFERENCES[:7]))
    assert reply.labels == WORDS
    assert column(reply, "name") == [[f"{word}{row}"] for row, word in enumerate(WORDS)]
    with connected(server) as sock:
        for _ in range(2):  # unescaped, as curl sends it
            sock.sendall(head("/v1/indexes/wörds%20&%20co/search?æø=1", content_length=len(PICTURE)) + PICTURE)
            assert "no option 'æø'" in receive(sock).message


def test_a_large_batch_keeps_its_order_and_an_empty_one_is_answered(server):
    order = np.random.default_rng(0).integers(200, size=6000)
    reply = call(server, "POST", "/v1/indexes/vectors/search?k=2", {"vectors": VECTORS[order].tolist()})
    assert [ids[0] for ids in column(reply, "id")] == order.tolist()
    assert call(server, "POST", "/v1/indexes/vectors/classify?k=1", {"vectors": VECTORS[5].tolist()}).labels == [2]
    for empty in ({"images": []}, {"vectors": []}, tensor(REFERENCES[:0])):
        assert call(server, "POST", CLASSIFY, empty).labels == []


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 80), st.sampled_from([None, 0, 3]), st.integers(0, 1 << 30))
def test_vectors_are_the_same_wherever_their_text_is_cut(rows, width, block, indent, seed):
    vectors = np.random.default_rng(seed).normal(size=(rows, width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_BLOCK", block)
        for array in (vectors, vectors[0]):
            body = json.dumps({"vectors": array.tolist()}, indent=indent).encode()
            assert np.array_equal(bodies.parse_upload(body, b"", Images).images, array)


@given(
    st.sampled_from(
        [
            form([("images", b"picture", "a.png"), ("labels", "cat")]),
            b'{"vectors": [[1, 2.5], [3, 4e1], [5, 6]], "labels": ["a", 1], "attributes": {"a": [null]}}',
            b'{"images": ["data:,QUJD", "QQ=="]}',
            b'{"tensor": {"data": "QUJD", "shape": [1, 3], "type": "uint8"}}',
        ]
    ),
    st.lists(
        st.tuples(st.integers(0, 150), st.integers(0, 3), st.sampled_from([*b'[]{},:";=-\\ \r\n09\xff'])), max_size=3
    ),
)
def test_a_damaged_body_is_read_or_refused(body, edits):
    for place, length, byte in edits:
        place %= len(body)
        body = body[:place] + bytes([byte]) + body[place + length :]
    with pytest.MonkeyPatch.context() as patch, suppress(InvalidInputError):
        patch.setattr(bodies, "_BLOCK", 8)
        images = bodies.parse_upload(body, b"multipart/form-data; boundary=cut", Addition).images
        assert isinstance(images, np.ndarray) or {type(image) for image in images} <= {bytes}


def test_calls_share_a_batch_and_a_bad_one_fails_alone(monkeypatch):
    gate = Gate(monkeypatch)
    with running({"small": small_index()}, http_port=0, metrics_port=0) as server, ThreadPoolExecutor(9) as pool:
        queries = REFERENCES[:9].astype(np.float32)
        queries[4] = np.nan
        replies = [pool.submit(call, server, "POST", f"{CLASSIFY}?k=1", tensor(query)) for query in queries]
        wait_for(lambda: metric(server, "nearvote_queued_calls") == 9)
        gate.open()
        assert replies.pop(4).result().json["error"]["rows"] == [0]
        assert [reply.result().labels[0] for reply in replies] == [0, 1, 2, 3, 5, 6, 0, 1]
        assert max(gate.batches) > 1


@pytest.mark.parametrize(
    ("query", "body", "status", "words"),
    [
        ("", b"", 400, "no body"),
        ("", b"photo.jpg", 400, "row 0"),
        ("", {"images": [__file__]}, 400, "opens no path"),
        ("", {}, 400, "exactly one"),
        ("", {"images": [], "vectors": []}, 400, "exactly one"),
        ("", {"images": [], "k": 3}, 400, "unknown field `k`"),
        ("", b"[[1, 2]]", 400, "JSON object, of images, vectors, tensor"),
        ("", b'{"vectors": [1, 2', 400, "truncated"),
        ("", b'{"images": ["\xff"]}', 400, "JSON"),
        ("", b'{"vectors": [1e999]}', 400, "finite"),
        ("", {"vectors": [[1, 2], [1]]}, 400, "differ in length"),
        ("", {"vectors": [[1] * 64] * 600 + [[1]] * 40_000}, 400, "differ in length"),
        ("", {"vectors": "7" * 70_000}, 400, "list of finite numbers"),
        ("", {"vectors": QUERIES.tolist()}, 400, "as a tensor"),
        ("", {"vectors": [1, 2]}, 400, "shape (8, 8)"),
        ("", {"tensor": {"data": "AAAA", "shape": [8, 8], "type": "uint8"}}, 400, "has 64 bytes"),
        ("", {"tensor": {"data": "", "shape": [0, 10**30], "type": "uint8"}}, 400, "shape"),
        ("", [("file", PICTURE, "a.png")], 400, "must be called images"),
        ("", [("images", PICTURE, "a.png"), ("k", "3")], 400, "query string"),
        ("?K=3", PICTURE, 400, "no option 'K' here. The options are timeout, k,"),
        ("?k=three", PICTURE, 400, "k can't be 'three'"),
        ("?k=1&k=2", PICTURE, 400, "twice"),
        ("?k=301", PICTURE, 400, "300"),
        ("?weights=softmax", PICTURE, 400, "cosine"),
        ("?where=oslo", PICTURE, 400, "NAME=VALUE"),
        ("?classes=cat", PICTURE, 400, "labels are integers"),
        ("?classes=%ff", PICTURE, 400, "UTF-8"),
        ("?k=300", tensor(noise(4000)), 413, "neighbours"),
        ("?top=100&k=1", tensor(noise(11_000)), 413, "top"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_request_is_told_its_fault(server, query, body, status, words):
    reply = call(server, "POST", CLASSIFY + query, body)
    assert reply.refusal == (status, "INVALID_INPUT" if status == 400 else "LIMIT_EXCEEDED")
    assert words in reply.message


def test_an_error_names_its_rows_and_is_counted(server):
    before = metric(server, "nearvote_errors_total", reason="INVALID_INPUT")
    reply = call(server, "POST", CLASSIFY, [("images", picture) for picture in (PICTURE, b"junk", PICTURE, b"")])
    assert reply.json["error"]["rows"] == [1, 3]
    assert metric(server, "nearvote_errors_total", reason="INVALID_INPUT") == before + 1
    assert metric(server, "nearvote_calls_total", method="http classify") > 0


def test_paths_and_methods(server):
    for path in ("/v1/indexes/none/classify", "/v1/indexes//classify", "/v1/classify", "/v1/indexes/%ff/search"):
        assert call(server, "POST", path, PICTURE).refusal == (404, "NOT_FOUND")
    wrong = call(server, "GET", CLASSIFY)
    assert (wrong.status, wrong.headers["allow"]) == (405, "POST, OPTIONS")
    assert call(server, "HEAD", "/v1/indexes/")[::2] == (200, None)
    assert call(server, "GET", "/health").json == call(server, "GET", "/health/liveness").json == {"status": "SERVING"}


def test_descriptions_are_the_indexes_own(server, indexes):
    listing = call(server, "GET", "/v1/indexes").json
    expected = {name: json.loads(json.dumps({"name": name, **asdict(index.info())})) for name, index in indexes.items()}
    assert {one["name"]: one for one in listing["indexes"]} == expected
    assert (listing["limits"]["k"], listing["writable"]) == (4096, False)
    assert call(server, "GET", f"/v1/indexes/{quote(ODD_NAME)}").json == expected[ODD_NAME]


def test_a_fault_in_the_server_stays_in_its_log(monkeypatch, caplog):
    def fail(_):
        raise OSError("/secret/path")

    Gate(monkeypatch, fail)
    with running({"small": small_index()}, http_port=0) as server:
        reply = call(server, "POST", CLASSIFY, tensor(QUERIES))
    assert reply.refusal == (500, "INTERNAL")
    assert "secret" not in reply.message
    assert "/secret/path" in caplog.text


def test_a_connection_serves_any_framing_in_turn(server):
    size = len(PICTURE)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in PICTURE) + b"0\r\n\r\n"
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AAEAAEAA"}
    with connected(server) as sock:
        for request in (
            head(content_length=size) + PICTURE,
            head(transfer_encoding="chunked") + chunks,
            head(content_length=size, **offer) + PICTURE,
            head(transfer_encoding="chunked", **offer) + chunks,
        ):
            sock.sendall(request)
            assert column(receive(sock), "id")[0][0] == 0
        sock.sendall(head(content_length=size, expect="100-continue"))
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(PICTURE)
        assert receive(sock).status == 200


def test_a_server_without_the_port_loads_none_of_this():
    code = """if True:
        import sys
        from nearvote.index import Index
        from nearvote.server import running
        with running({"a": Index.build([[0], [1]], [0, 1], k=1)}) as server:
            assert server.http_address is None
        assert not {"uvicorn", "httptools", "msgspec", "multipart", "nearvote.server.http"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
