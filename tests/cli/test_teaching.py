import json
from pathlib import Path

import numpy as np

from nearvote.index import Index


def labels(outcome):
    return [one["label"] for one in json.loads(outcome.out)]


def test_classify_searches_only_the_references_that_match(nearvote, shop):
    rows = (f"{file},{file.parent.name},{'oslo' if row % 2 else 'bergen'},{row % 3}" for row, file in enumerate(shop))
    Path("list.csv").write_text("\n".join(["file,label,store,aisle", *rows]))
    nearvote("build list.csv --out stores --attribute-columns store,aisle")
    assert labels(nearvote(f"classify stores {shop[0]} --classes Sneaker,Trouser --json")) != ["Bag"]
    (answer,) = json.loads(nearvote(f"classify stores {shop[0]} -k 30 --where store=oslo --where aisle=0,2 --json").out)
    assert sorted(one["id"] for one in answer["neighbors"]) == [row for row in range(30) if row % 2 and row % 3 != 1]
    assert answer["neighbors"][0]["attributes"]["store"] == "oslo"
    nearvote(f"classify stores {shop[0]} --classes Sneakers", fails="no class 'Sneakers'")
    nearvote(f"classify stores {shop[0]} --where shop=oslo", fails="no attribute 'shop'")
    nearvote(f"classify stores {shop[0]} --where store=rome", fails="No reference matches")


def test_an_index_grows_from_nothing(nearvote, shop):
    assert "0 references" in nearvote("build --empty --out new --features gradients").out
    assert "first add" in nearvote("info new").out
    nearvote(f"classify new {shop[0]}", fails="empty")
    nearvote(f"add new {shop[0]} --label Bag")
    assert labels(nearvote(f"classify new {shop[15]} --json")) == ["Bag"]
    nearvote("add new photos")
    assert labels(nearvote(f"classify new {shop[15]} -k 1 --json")) == ["Sneaker"]
    assert len(Index.open("new")) == 30
    nearvote("build --out other", fails="--empty")


def test_rebuild_changes_the_features_and_keeps_the_rest(nearvote, shop):
    nearvote("rebuild shop", fails="--keep-pictures")
    nearvote("build photos --out kept --keep-pictures --ties lowest")
    with Index.edit("kept") as index:
        index.remove([0, 7])
        index.add(shop[0], "Purse", names=["first"], attributes={"store": "oslo"})
    nearvote("rebuild kept --features gradients")
    new, ids = Index.open("kept"), index.ids
    assert (new.info().features, new.info().ties, new.ids.tolist()) == ("gradients", "lowest", ids.tolist())
    for look_up in ("labels_of", "names_of"):
        np.testing.assert_array_equal(getattr(new, look_up)(ids), getattr(index, look_up)(ids))
    assert new.attributes_of(ids[-2:])["store"].tolist() == [None, "oslo"]
    assert new.pictures_of([30, 1]) == [shop[0].read_bytes(), shop[1].read_bytes()]
    fresh = Index.build([shop[0], shop[1]], [0, 1], features="gradients", learn=False)
    np.testing.assert_array_equal(new.vectors_of([30, 1]), fresh.vectors_of([0, 1]))
    assert new.add(shop[7], "Bag").tolist() == [31]


def test_compact_erases_what_was_removed(nearvote, shop):
    def is_on_disk():
        return any(shop[3].read_bytes() in file.read_bytes() for file in Path("kept").iterdir())

    nearvote("build photos --out kept --keep-pictures")
    nearvote("remove kept 3")
    assert is_on_disk()
    nearvote("compact kept")
    assert not is_on_disk()


def test_a_forced_build_says_how_many_later_additions_go(nearvote, shop):
    with Index.edit("shop") as index:
        index.add(np.full((2, 28, 28), 99, np.uint8), "Grey")
    nearvote("build photos --out shop", fails="2 of them added since")
    assert "2 of them added since" in nearvote("build photos --out shop --force").err
