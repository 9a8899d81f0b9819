"""The commands that change an index do the same to a folder and through a server."""

from contextlib import nullcontext

import pytest

from nearvote.index import Index
from nearvote.server import running
from tests.evaluation.support import save_pictures


@pytest.fixture(params=["folder", "server"])
def target(request, shop):
    with running({"shop": "shop"}, writable=True) if request.param == "server" else nullcontext() as server:
        yield f"{server.address}/shop" if server else "shop"


@pytest.fixture
def more(sample, tmp_path):
    rows = (sample.labels == "Coat").nonzero()[0][:4]
    return save_pictures(tmp_path / "more", sample.images[rows], sample.labels[rows])


def test_every_change(nearvote, target, more):
    def said(line):
        return nearvote(line.replace("TARGET", target)).out.replace(target, "TARGET").strip()

    assert said(f"add TARGET {more[0]} --label Coat --attribute store=oslo --attribute aisle=7") == (
        "Added 1 reference, with id 30. New class: Coat. TARGET now holds 31."
    )
    assert said("add TARGET more/Coat --label Coat") == (
        "Added 3 references, with ids 31 to 33. It already held 1. TARGET now holds 34."
    )
    assert said("add TARGET photos") == "Added 0 references. It already held 30. TARGET now holds 34."
    assert said(f"relabel TARGET Coat/{more[1].name} --label 007") == "Labelled 1 reference as 007."
    assert said("relabel TARGET 0 1 --by id --label 7") == "Labelled 2 references as 7."
    assert said("rename TARGET 007=Coat Sneaker=Shoe") == "Renamed 2 classes. TARGET now has 5."
    assert said("rename TARGET 7 a=b") == "Renamed 1 class. TARGET now has 5."
    assert Index.open("shop").attributes_of([30])["aisle"].tolist() == [7]
    assert said("remove TARGET --where store=oslo") == "Removed 1 reference. TARGET now holds 33."
    assert said("remove TARGET --classes Trouser,a=b") == "Removed 12 references. TARGET now holds 21."
    assert said("remove TARGET 2 --by id") == "Removed 1 reference. TARGET now holds 20."
    assert "k=3" in said("set TARGET --k 3")
    info = Index.open("shop").info()
    assert (info.classes, info.class_sizes, info.k) == (("Bag", "Coat", "Shoe"), (7, 3, 10), 3)


def test_mistakes_change_nothing(nearvote, target):
    version = Index.open("shop").version
    mistakes = {
        "remove {}": "ids or names",
        "remove {} 1 --classes Bag": "ids or names",
        "remove {} --classes Hat": "no class 'Hat'",
        "remove {} 1 99 --by id": "no reference with id 99",
        "relabel {} absent.png --label Bag": "absent.png",
        "relabel {} 1 --by id --label ' '": "empty",
        "rename {} Bag": "cta=cat",
        "rename {} Bag=A Bag=B": "twice",
        "rename {} Hat=Cap": "no class 'Hat'",
        "add {} photos --attribute oslo": "store=oslo",
    }
    for line, cause in mistakes.items():
        nearvote(line.format(target), fails=cause)
    assert Index.open("shop").version == version


def test_a_server_wants_its_write_token_and_to_know_what_a_number_is(nearvote, shop, tmp_path):
    (tmp_path / "token").write_text("secret\n")
    with running({"shop": "shop"}, writable=True, write_token="secret") as server:
        nearvote(f"set {server.address} --k 3", fails="write token")
        nearvote(f"remove {server.address} 4 --token-file token", fails="--by id")
        assert "Removed 1" in nearvote(f"remove {server.address} 4 --by id --token-file token").out


def test_an_empty_index_is_filled_by_the_commands(nearvote, more):
    Index.build([], []).save("new")
    assert "New class: 5." in nearvote(f"add new {more[0]} {more[1]} --label 5").out
    nearvote("rename new 5=6")
    assert Index.open("new").info().classes == (6,)


def test_typed_words_are_read_as_a_tables_cells_are(nearvote, shop, more):
    assert "New class" not in nearvote(f"add shop {more[0]} --label ' Bag ' --attribute store=").out
    nearvote("relabel shop 0 --label 'Sneaker '")
    index = Index.open("shop")
    assert index.labels_of([0, 30]).tolist() == ["Sneaker", "Bag"]
    assert index.attributes_of([30])["store"].tolist() == [None]
    nearvote("add shop more/Coat --label Coat", fails=f"holds 'Coat/{more[0].name}' as id 30")
