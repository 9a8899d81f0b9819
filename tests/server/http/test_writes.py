from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import numpy as np
import pytest

from nearvote.client import Client
from nearvote.index import Index
from nearvote.server import running
from tests.server.http.support import PICTURE, call, form, tensor, text
from tests.server.support import LABELS, REFERENCES, encoded, noise

NEW = noise(3, seed=5)
FILES = [("images", encoded(image), "same.png") for image in NEW]
WORDS = ["a", "b", "a,b", "7", "007", '<i> & "æ"', "c"]


@pytest.fixture
def ask(tmp_path):
    """Calls a writable server, by a path that follows /v1/indexes/."""
    attributes = {"floor": (LABELS % 3).tolist(), "store": ["oslo", "a=b,c"] * 150}
    Index.build(REFERENCES, LABELS, attributes=attributes).save(tmp_path / "numbers")
    Index.build(REFERENCES, [WORDS[label] for label in LABELS], names=list(range(1000, 1300))).save(tmp_path / "words")
    with running({name: tmp_path / name for name in ("numbers", "words")}, http_port=0, writable=True) as server:

        def ask(method, path, body=None, **headers):
            return call(server, method, f"/v1/indexes/{path}", body, **headers)

        ask.server = server
        yield ask


def done(reply):
    assert reply.status == 200, reply.json
    return reply.json["ids"]


def nearest(ask, path, images):
    return [result["neighbors"] for result in ask("POST", path, tensor(images)).json["results"]]


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("labels=8,9&labels=-1&attributes=floor=4&attributes=code=007&attributes=code=&attributes=code=7", FILES),
        (
            "",
            [*FILES, ("attributes", "floor=4"), *(("labels", one) for one in ("8", "9", "-1"))]
            + [("attributes", f"code={one}") for one in ("007", "", "7")],
        ),
        ("labels=8,9,-1", {**tensor(NEW), "attributes": {"floor": 4, "code": ["007", None, "7"]}}),
        (
            "",
            {
                "images": [text(file[1]) for file in FILES],
                "labels": [8, 9, -1],
                "attributes": {"floor": [4, 4, 4], "code": ["007", None, "7"]},
            },
        ),
    ],
    ids=range(4),
)
def test_an_add_in_any_form_is_on_disk_and_seen_at_once(ask, tmp_path, query, body):
    reply = ask("POST", f"numbers/references?{query}", body)
    assert (done(reply), reply.json["count"]) == ([300, 301, 302], 303)
    found = [(one["id"], one["label"], one["attributes"]) for (one,) in nearest(ask, "numbers/search?k=1", NEW)]
    assert found == [
        (300, 8, {"floor": 4, "code": "007"}),
        (301, 9, {"floor": 4}),
        (302, -1, {"floor": 4, "code": "7"}),
    ]
    with Client(ask.server.address, "numbers") as client:
        for other in (client, Index.open(tmp_path / "numbers")):
            assert other.classify(NEW, 1).labels.tolist() == [8, 9, -1]
            assert other.info().version == reply.json["version"]


def test_files_keep_their_names_unless_others_are_given(ask):
    others = [("images", encoded(image), name) for image, name in zip(noise(2, seed=6), ("blob", "x.png"), strict=True)]
    for _ in range(2):
        assert done(ask("POST", "words/references?labels=a", FILES)) == [300, 301, 302]
    done(ask("POST", "words/references?labels=a", others[:1]))
    done(ask("POST", "words/references?labels=a&names=12", others[1:]))
    found = nearest(ask, "words/search?k=1", np.concatenate([NEW, noise(2, seed=6)]))
    assert [one["name"] for (one,) in found] == ["same.png", "same (2).png", "same (3).png", "", "12"]
    assert ask("POST", "words/references?labels=a&names=12", encoded(noise(1, seed=7)[0])).refusal == (409, "CONFLICT")


def test_filters_take_integers_and_strings_from_the_query_string(ask):
    def ids(index, **options):
        (found,) = nearest(ask, f"{index}/classify?{urlencode({'k': 300, **options}, doseq=True)}", NEW[:1])
        return sorted(neighbor["id"] for neighbor in found)

    assert ids("numbers", classes=["1,2", 5]) == [row for row in range(300) if row % 7 in (1, 2, 5)]
    expected = [row for row in range(1, 300, 2) if row % 7 % 3 != 1]
    assert ids("numbers", where=["floor=0", "store=a=b,c", "floor=2"]) == expected
    for label, word in enumerate(WORDS):
        assert ids("words", classes=word) == list(range(label, 300, 7))
    assert "no attribute 'aisle'" in ask("POST", "numbers/search?where=aisle=1", PICTURE).message


def test_ids_and_names_are_never_taken_for_each_other(ask):
    assert done(ask("DELETE", "words/references?ids=1,2&ids=3")) == [1, 2, 3]
    assert done(ask("DELETE", "words/references?names=1004")) == [4]
    assert done(ask("DELETE", "words/references", {"names": ["1005"]})) == [5]
    for query in ("ids=1006", "names=6", "ids=6,1"):
        assert ask("DELETE", f"words/references?{query}").refusal == (404, "NOT_FOUND")
    assert ask("GET", "words").json["count"] == 295


def test_a_filter_removes_just_what_it_matches(ask):
    assert done(ask("DELETE", "words/references?classes=a,b")) == list(range(2, 300, 7))
    ask("DELETE", "words/references?classes=a,b")
    assert {"a", "b"} <= set(ask("GET", "words").json["classes"])
    assert done(ask("DELETE", "numbers/references?classes=3&where=store=oslo")) == list(range(10, 300, 14))
    assert done(ask("DELETE", "numbers/references", {"where": {"floor": 2}, "classes": 5})) == list(range(5, 300, 7))


def test_relabel_rename_and_set(ask, tmp_path):
    assert done(ask("PATCH", "numbers/references?ids=0,1&labels=20")) == [0, 1]
    assert done(ask("PATCH", "numbers/references", {"ids": [2, 3], "labels": [21, 22]})) == [2, 3]
    done(ask("PATCH", "numbers/classes?old=20,21&new=21,20"))
    done(ask("PATCH", "numbers/classes", {"old": [4, 5], "new": 6}))
    done(ask("PATCH", "numbers/defaults?k=1&max_distance=0.5&balance=true"))
    assert Index.open(tmp_path / "numbers").classify(REFERENCES[:8]).labels.tolist() == [21, 21, 20, 22, 6, 6, 6, 0]
    assert not ask("POST", "numbers/classify", tensor(NEW)).json["results"][0]["known"]
    done(ask("PATCH", "numbers/defaults", {"reject": 0}))
    assert [ask("GET", "numbers").json[name] for name in ("k", "balance", "max_distance")] == [1, True, None]

    assert done(ask("PATCH", "words/references?names=1000&labels=8")) == [0]
    done(ask("PATCH", f"words/classes?{urlencode({'old': '007', 'new': WORDS[5]})}"))
    assert ask("POST", "words/classify?k=1", tensor(REFERENCES[[0, 4]])).labels == ["8", WORDS[5]]


@pytest.mark.parametrize(
    ("body", "count", "shape"),
    [(PICTURE, 1, None), ({"vectors": [[1, 2, 3], [4, 5, 7]]}, 2, [3]), ({"vectors": [1, 2]}, 1, [2])],
    ids=range(3),
)
def test_an_empty_index_can_be_taught(tmp_path, body, count, shape):
    Index.build([], [], features="pixels").save(tmp_path / "new")
    with running({"new": tmp_path / "new"}, http_port=0, writable=True) as server:
        assert call(server, "GET", "/v1/indexes/new").json["classes"] == []
        assert call(server, "POST", "/v1/indexes/new/classify", body).status == 400
        assert call(server, "POST", "/v1/indexes/new/references?labels=7", body).json["count"] == count
        assert call(server, "POST", "/v1/indexes/new/classify", body).labels == ["7"] * count
        assert shape in (None, call(server, "GET", "/v1/indexes/new").json["shape"])


def test_a_write_with_a_key_is_made_once(ask):
    def add(key):
        return done(ask("POST", "words/references?labels=new", tensor(NEW), idempotency_key=key))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(add, ["first"] * 8)) == [[300, 301, 302]] * 8
    assert add("second") == [303, 304, 305]
    for _ in range(2):
        assert done(ask("DELETE", "words/references?ids=300", idempotency_key="third")) == [300]
    assert ask("GET", "words").json["count"] == 305


def test_a_wrong_write_changes_nothing(ask):
    version = ask("GET", "numbers").json["version"]
    for method, path, body, words in [
        ("POST", "references", PICTURE, "lacks labels"),
        ("POST", "references?labels=cat", PICTURE, "labels are integers"),
        ("POST", "references?labels=1,2", FILES, "3 images and 2 labels"),
        ("POST", "references?labels=" + "9" * 19, PICTURE, "64-bit"),
        ("POST", "references?labels=1", [*FILES, ("labels", "2")], "not in both"),
        ("POST", "references?labels=1", [*FILES, ("label", "2")], "no option 'label'"),
        ("POST", "references?labels=1", [*FILES, ("images", b"junk")], "row 3"),
        ("POST", "references?labels=1", {"images": [text(__file__.encode())]}, "row 0"),
        ("POST", "references", {**tensor(NEW), "labels": 1.5}, "labels"),
        ("DELETE", "references", None, "Say what"),
        ("DELETE", "references", {"where": {}}, "Say what"),
        ("DELETE", "references?class=1", None, "no option 'class'"),
        ("DELETE", "references?ids=", None, "ids"),
        ("DELETE", "references?ids=1&names=a", None, "not both"),
        ("DELETE", "references?classes=1", {"where": {"floor": 1}}, "not in both"),
        ("PATCH", "references?labels=1", None, "Say what"),
        ("PATCH", "references?ids=1", None, "lacks labels"),
        ("PATCH", "references?ids=1,2,3&labels=1,2", None, "labels"),
        ("PATCH", "classes?old=1", None, "lacks new"),
        ("PATCH", "classes?old=1,1&new=2,3", None, "once"),
        ("PATCH", "classes", {"old": 1, "new": "one"}, "integers"),
        ("PATCH", "defaults", None, "Say what"),
        ("PATCH", "defaults?k=0", None, "k can't be"),
        ("PATCH", "defaults", b"k=3", "JSON object"),
    ]:
        reply = ask(method, f"numbers/{path}", body)
        assert reply.status == 400, (path, reply.json)
        assert words in reply.message, path
    cut_short = form(FILES)[:-9]
    reply = ask("POST", "numbers/references?labels=1", cut_short, content_type="multipart/form-data; boundary=cut")
    assert "Unexpected end" in reply.message
    for empty in ({"ids": []}, {"classes": []}, {"where": {"floor": []}}):
        ask("DELETE", "numbers/references", empty)
    assert ask("GET", "numbers").json["version"] == version
