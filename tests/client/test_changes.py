"""A client changes an index as `Index` does: the same arguments, results and errors."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from nearvote.contract import InvalidInputError, NearvoteError, UnavailableError
from nearvote.datasets import Dataset, load
from nearvote.index import Index
from nearvote.server import running
from nearvote.server.served import Served
from tests.server.support import LABELS, REFERENCES, assert_same, encoded, metric, noise

NEW, MANY = noise(6, seed=1), noise(5000, seed=2)
WORDS = np.array(list("abcdefg"))[LABELS]
SHOPS = [("oslo", "bergen", None)[row % 3] for row in range(300)]


def shop():
    names = [f"n{row}" for row in range(300)]
    return Index.build(REFERENCES, WORDS, names=names, attributes={"store": SHOPS, "aisle": LABELS * -2})


def outcome(change, target):
    try:
        result = change(target)
    except NearvoteError as error:
        return type(error), str(error)
    return result if result is None else (result.dtype, result.tolist())


def assert_alike(client, index, queries=NEW):
    # The size, and the kind of an index that was emptied, depend on how far a compaction has come.
    ours, theirs = (replace(one.info(), version="", size_bytes=0, kind="auto") for one in (client, index))
    assert ours == theirs
    if theirs.count:
        got, expected = client.search(queries, min(40, theirs.count)), index.search(queries, min(40, theirs.count))
        assert_same(replace(got, version=""), replace(expected, version=""))


CHANGES = {
    "one image": lambda to: to.add(NEW[0], "new"),
    "one, named and described": lambda to: to.add(NEW[0], ["a"], names="x", attributes={"store": "rome", "size": 3}),
    "one label for all": lambda to: to.add(NEW, "猫", attributes={"aisle": [1, None, 2.0, "x", np.nan, 5]}),
    "one flattened": lambda to: to.add(NEW[0].ravel().tolist(), np.str_("a")),
    "fractions": lambda to: to.add(NEW * 0.9 + 0.3, tuple("abcabc"), names=np.arange(6)),
    "none": lambda to: to.add(NEW[:0], []),
    "no pictures": lambda to: to.add([], []),
    "pictures": lambda to: to.add([encoded(NEW[0]), Image.fromarray(NEW[1])], ["a", "z"], names=["p", ""]),
    "many pictures": lambda to: to.add([encoded(image) for image in MANY[:300]], "z", attributes={"store": "rome"}),
    "many": lambda to: to.add(MANY, WORDS[np.arange(5000) % 300], names=range(5000), attributes={"n": range(5000)}),
    "a data set": lambda to: to.add(Dataset(NEW, WORDS[:6], attributes={"size": np.arange(6)}), attributes={"n": 1}),
    "what it holds": lambda to: to.add(REFERENCES[3:5], WORDS[3:5], names=["n3", "n4"]),
    "by id": lambda to: to.remove(np.array([[5, 3], [3, 9]])),
    "by name and id": lambda to: to.remove(["n7", 8]),
    "nothing": lambda to: to.remove([]),
    "by filter": lambda to: to.remove(classes=["a", "b"], where={"store": "oslo"}),
    "everything": lambda to: to.remove(range(300)),
    "more than a part": lambda to: to.remove([*range(200)] * 30),
    "relabel": lambda to: to.relabel(["n1", 2], "other"),
    "relabel each": lambda to: to.relabel([*range(300)] * 20, [f"c{row % 3}" for row in range(6000)]),
    "rename and merge": lambda to: to.rename({"a": "b", "c": "007"}),
    "rename to numbers": lambda to: to.rename({letter: ord(letter) for letter in "abcdefg"}),
    "set": lambda to: to.set(k=9, weights="distance", balance=True, ties=None),
    "reject": lambda to: to.set(reject=0.2),
}
MISTAKES = {
    "no labels": lambda to: to.add(NEW),
    "too few labels": lambda to: to.add(NEW, ["a"]),
    "too few of many": lambda to: to.add(MANY, ["a"]),
    "too few names": lambda to: to.add(NEW, "a", names=["x"]),
    "too few values": lambda to: to.add(NEW, "a", attributes={"store": ["x"]}),
    "numbers for words": lambda to: to.add(NEW, 3),
    "mixed labels": lambda to: to.add(NEW[:2], ["a", 1]),
    "a long label": lambda to: to.add(NEW, "a" * 2000),
    "an attribute's fraction": lambda to: to.add(NEW[:2], "a", attributes={"size": [1, 1.5]}),
    "attributes as a list": lambda to: to.add(NEW, "a", attributes=["oslo"]),
    "another shape": lambda to: to.add(noise(3, (5, 5)), "a"),
    "another shape, many": lambda to: to.add(noise(300, (5, 5)), "a"),
    "NaN in a late part": lambda to: to.add(np.where(np.arange(5000)[:, None, None] == 4900, np.nan, MANY), "a"),
    "a late bad picture": lambda to: to.add([*(encoded(image) for image in MANY[:200]), b"junk"], "a"),
    "a name that is taken": lambda to: to.add(NEW[0], "a", names=["n1"]),
    "a picture's name that is taken": lambda to: to.add([encoded(NEW[0])], "a", names=["n1"]),
    "a held picture": lambda to: to.add([encoded(REFERENCES[0])], "b"),
    "an absent id": lambda to: to.remove([1, 300]),
    "an absent name in a late part": lambda to: to.remove([*[1] * 5000, "absent"]),
    "a mask": lambda to: to.remove(LABELS == 1),
    "no choice": lambda to: to.remove(),
    "an empty filter": lambda to: to.remove(where={}),
    "no classes": lambda to: to.remove(classes=[]),
    "both choices": lambda to: to.remove([1], classes="a"),
    "an unknown attribute": lambda to: to.remove(where={"colour": "red"}),
    "two labels for one": lambda to: to.relabel([1, "n1"], ["a", "b"]),
    "labels for too few": lambda to: to.relabel([1, 2], ["a"]),
    "an absent class": lambda to: to.rename({"z": "a"}),
    "no mapping": lambda to: to.rename(["a", "b"]),
    "k too large": lambda to: to.set(k=301),
    "an unknown default": lambda to: to.set(nprobe=3),
    "reject and a distance": lambda to: to.set(reject=0.1, max_distance=3),
    "a request id": lambda to: to.set(k=3, request_id=7),
}


@pytest.mark.parametrize("name", [*CHANGES, *MISTAKES])
def test_every_change_and_mistake(connect, name):
    change, index, served = (CHANGES | MISTAKES)[name], shop(), shop()
    with running({"shop": served}, writable=True) as server:
        client, version = connect(server.address), served.version
        expected = outcome(change, index)
        assert outcome(change, client) == expected
        assert (name in MISTAKES) == (expected is not None and isinstance(expected[1], str))
        assert name in CHANGES or served.version == version
        assert_alike(client, index)
        client.close()


@pytest.fixture
def stored(tmp_path):
    shop().save(tmp_path / "shop")
    return tmp_path / "shop"


def test_a_write_is_on_disk_and_seen_by_the_next_read(connect, stored):
    with running({"shop": stored}, writable=True, reload_seconds=1000) as server:
        client = connect(server.address)
        for number, image in enumerate(MANY[:40]):
            (new,) = client.add(image, f"class {number}", names=[f"new {number}"])
            votes = client.classify(image, 1)
            assert (votes.labels[0], votes.neighbors.ids[0, 0], len(votes.classes)) == (
                f"class {number}",
                new,
                8 + number,
            )
        assert Index.open(stored).names_of([339]).tolist() == ["new 39"]

        with Index.open(stored, writable=True) as other:
            other.relabel([339], "by another")
        assert client.classify(MANY[39], 1).labels[0] == "by another"


def test_a_folder_of_pictures_keeps_its_names_and_text_labels_and_goes_in_whole(connect, tmp_path):
    for number, image in enumerate(MANY[:150]):
        (folder := tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(encoded(image))
    index, photos = shop(), load(tmp_path / "photos")
    index.add(NEW[0], "a", names=[photos.names[0]])
    index.save(tmp_path / "shop")
    with running({"shop": tmp_path / "shop"}, writable=True) as server:
        client, last = connect(server.address), tmp_path / "photos" / photos.names[-1]
        content, files = last.read_bytes(), sorted((tmp_path / "shop").iterdir())
        for spoil in (lambda: last.write_bytes(b"junk"), last.unlink):
            spoil()
            with pytest.raises(InvalidInputError, match=last.name):
                client.add(photos)
        assert (client.info().count, sorted((tmp_path / "shop").iterdir())) == (301, files)
        last.write_bytes(content)
        assert client.add(photos).tolist() == index.add(photos).tolist()
        assert_alike(client, index, MANY[:150])
        assert client.search(MANY[0], 1).names[0, 0] == "0/0 (2).png"


@pytest.mark.parametrize("first", [lambda to: to.add(NEW[0], 4), lambda to: to.add(MANY, 4)], ids=["one", "many"])
def test_an_empty_index_takes_its_shape_from_the_first_add(connect, tmp_path, first):
    (index := Index.build([], [])).save(tmp_path)
    with running({"new": tmp_path}, writable=True) as server:
        client = connect(server.address)
        assert_alike(client, index)
        assert outcome(lambda to: to.classify(NEW), client) == outcome(lambda to: to.classify(NEW), index)
        assert outcome(first, client) == outcome(first, index)
        assert_alike(client, index)


@pytest.mark.parametrize("images", [NEW[:1], MANY], ids=["one request", "parts"])
def test_a_write_whose_reply_is_lost_is_made_once(connect, monkeypatch, stored, images):
    write, attempts = Served.commit, []

    def unlucky(served, change):
        attempts.append(write(served, change))
        if len(attempts) % 3:
            raise UnavailableError("The reply is lost.")
        return attempts[-1]

    monkeypatch.setattr(Served, "commit", unlucky)
    with running({"shop": stored}, writable=True, metrics_port=0) as server:
        client = connect(server.address)
        ids = [client.add(images, "z", request_id=name).tolist() for name in (None, "mine", "mine")]
        assert (len(attempts), client.info().count) == (9, 300 + 2 * len(images))
        assert ids[0] + ids[1] == ids[0] + ids[2] == list(range(300, 300 + 2 * len(images)))
        assert metric(server, "nearvote_errors_total", reason="UNAVAILABLE") == 6


FILTERS = [
    {"classes": ["a", "g"]},
    {"classes": "b", "where": {"store": "oslo"}},
    {"where": {"store": ["oslo", "bergen"], "aisle": np.array([-2, -4])}, "balance": True},
    {"classes": ["a"], "where": {"store": "oslo"}, "k": 1000},
    {"classes": None, "where": {}},
    {"classes": []},
    {"classes": [1]},
    {"classes": [1.5]},
    {"where": {"colour": "red"}},
    {"where": "oslo"},
]


def test_filters_and_attributes(connect):
    index = shop()
    with running({"shop": index}) as server:
        client = connect(server.address)
        for options in FILTERS * 2:
            for queries in (NEW[0], NEW[:0], MANY[:1200], [encoded(NEW[0])]):
                try:
                    expected = index.classify(queries, **options)
                except NearvoteError:
                    ask = lambda to: to.classify(queries, **options)  # noqa: B023, E731
                    assert outcome(ask, client) == outcome(ask, index)
                else:
                    assert_same(client.classify(queries, **options), expected)
        assert set(client.search(NEW, classes="a", where={"store": "oslo"}).attributes["store"].flat) == {"oslo"}
