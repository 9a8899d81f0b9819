"""`build`, `add`, `remove`, `set` and `info`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nearvote.datasets import SAMPLE
from nearvote.index import Index
from nearvote.server import running
from tests.evaluation.support import save_pictures


def info(nearvote, target):
    return json.loads(nearvote(f"info {target} --json").out)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"metric": "l2", "normalize": "center", "k": 5, "recall": 1, "shape": [28, 28], "max_distance": None}),
        ("--metric l1 --kind ivf --nlist 4 --recall 0.9", {"metric": "l1", "kind": "ivf", "recall": 0.9}),
        (
            "--k 3 --weights distance --ties lowest --balance",
            {"k": 3, "weights": "distance", "ties": "lowest", "balance": True},
        ),
        (
            "--size 14x20 --normalize minmax --max-distance 2.5",
            {"shape": [14, 20], "normalize": "minmax", "max_distance": 2.5},
        ),
        ("--features gradients --deskew --size 16", {"features": "gradients", "shape": [16, 16]}),
        ("--tune --weights softmax", {"metric": "cosine", "weights": "softmax"}),
        ("--shards 3 --threads 1", {"shards": 3}),
    ],
)
def test_build_stores_its_options(nearvote, options, expected):
    assert "200 references in 10 classes" in nearvote(f"build {SAMPLE} --out index --limit 200 {options}").out
    assert info(nearvote, "index").items() >= expected.items()


def test_build_reads_a_table_as_told(nearvote):
    Path("rows.csv").write_text("key,a,b,c,d,kind\nx,0,0,0,0,007\ny,9,9,9,9,8\n")
    nearvote("build rows.csv --out index --shape 2x2 --label-column kind --name-column key --k 1")
    found = Index.open("index").search(np.full((1, 2, 2), 1, np.uint8))
    assert (found.labels.item(), found.names.item(), found.distances.item()) == ("007", "x", 2)


def test_build_makes_photos_grey_and_skips_bad_ones_when_told(nearvote, shop):
    Image.new("RGB", (90, 60), "red").save("photos/Bag/red.jpg")
    Path("photos/Bag/empty.jpg").touch()
    nearvote("build photos --out shop --force", fails="empty.jpg")
    nearvote("build photos --out shop --force --skip-bad --grayscale")
    assert info(nearvote, "shop").items() >= {"count": 31, "shape": [28, 28]}.items()


def test_a_class_is_added_once_and_removed_by_id_or_name(nearvote, shop, sample):
    files = save_pictures(Path("more"), sample.images[sample.labels == "Dress"][:6], ["Dress"] * 6)
    assert (
        nearvote("add shop more").out == "Added 6 references, with ids 30 to 35. New class: Dress. shop now holds 36.\n"
    )
    version = info(nearvote, "shop")["version"]
    assert "Added 0 references. It already held 6." in nearvote("add shop more").out
    assert info(nearvote, "shop")["version"] == version
    assert json.loads(nearvote(f"classify shop {files[0]} -k 1 --json").out)[0]["label"] == "Dress"

    assert "Removed 3 references" in nearvote("remove shop 0 35 Dress/001.png").out
    assert Index.open("shop").ids.tolist() == [*range(1, 30), *range(31, 35)]


@pytest.mark.parametrize(("labels", "expected"), [(["a", "b"], ["7", "a", "b"]), ([1, 9], [1, 7, 9])])
def test_loose_pictures_take_a_label_of_the_indexs_type(nearvote, labels, expected):
    Index.build(np.zeros((2, 8, 8), np.uint8), labels).save("index")
    Image.new("RGB", (30, 30), "white").save("white.png")
    assert "with id 2" in nearvote("add index white.png --label 7").out
    assert info(nearvote, "index")["classes"] == expected
    assert Index.open("index").names_of([2]).tolist() == ["white.png"]


def test_a_number_that_is_also_a_name_must_be_explained(nearvote):
    Index.build(np.eye(4), range(4), names=[2, 3, 0, 1]).save("index")
    nearvote("remove index 2", fails="--by id or --by name")
    nearvote("remove index 2 --by name")
    nearvote("remove index 3 --by id")
    assert Index.open("index").ids.tolist() == [1, 2]


def test_set_changes_only_what_it_is_given(nearvote, shop):
    nearvote("set shop --k 3 --balance --reject 0.1")
    assert "k=3" in nearvote("set shop --recall 0.95").out
    stored = info(nearvote, "shop")
    assert (stored["k"], stored["balance"], stored["recall"]) == (3, True, 0.95)
    assert stored["max_distance"] > 0
    nearvote("set shop --no-balance --max-distance inf")
    assert info(nearvote, "shop").items() >= {"balance": False, "max_distance": None, "k": 3}.items()


def test_info_describes_a_served_index_or_the_whole_server(nearvote, shop):
    shutil.copytree("shop", "copy")
    assert "3: Bag (10), Sneaker (10), Trouser (10)" in nearvote("info shop").out
    with running({"a": "shop", "b": "copy"}) as server:
        local = info(nearvote, "shop")
        assert info(nearvote, f"{server.address}/a") == local
        assert info(nearvote, server.address) == {f"{server.address}/{name}": local for name in "ab"}


def test_a_later_table_is_read_in_the_order_of_the_indexs_columns(nearvote, tmp_path):
    (tmp_path / "new").mkdir()
    Path("old.csv").write_text("width,depth,label\n9.5,1,wide\n8.5,2,wide\n1.5,9,deep\n2.5,8,deep\n")
    Path("new/more.csv").write_text("label,depth,width\nwide,1,7.5\ndeep,7,1.5\n")
    Path("new/other.csv").write_text("label,height,width\nwide,1,7.5\n")
    nearvote("build old.csv --out boxes --k 1")
    with running({"boxes": "boxes"}) as server:
        scored = json.loads(nearvote(f"evaluate boxes {server.address}/boxes --data new/more.csv --json").out)
    assert [setting["accuracy"] for setting in scored["settings"]] == [1, 1]
    nearvote("add boxes new/other.csv", fails="no column of numbers called 'depth'")
    nearvote("add boxes new/more.csv")
    assert Index.open("boxes").vectors_of([4, 5]).tolist() == [[7.5, 1], [1.5, 7]]


def test_loose_pictures_are_not_named_by_the_folders_above_them(nearvote, shop, tmp_path):
    nearvote("remove shop 0")
    nearvote(f"add shop {tmp_path / shop[0]} --label Purse")
    assert Index.open("shop").names_of([len(shop)]).tolist() == [shop[0].name]


def test_a_class_folder_that_is_added_again_with_its_label_doubles_nothing(nearvote, shop, tmp_path):
    for path in (tmp_path / "photos" / "Bag", "photos/Bag", shop[0], tmp_path / shop[0]):
        assert "Added 0 references" in nearvote(f"add shop {path} --label Bag").out


@pytest.mark.parametrize("options", ["--size 4", "--grayscale", "--size 4 --shards 2", "--size 4 --tune"])
def test_an_index_of_resized_arrays_takes_them_in_their_original_shape(nearvote, options):
    images = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    np.savez("data.npz", images=images, labels=np.arange(20) % 2)
    np.save("queries.npy", images[7:8])
    nearvote(f"build data.npz --out index {options}")
    assert info(nearvote, "index")["shape"] == ([8, 8] if options == "--grayscale" else [4, 4, 3])
    with running({"index": "index"}) as server:
        for target in ("index", server.address):
            nearest = json.loads(nearvote(f"classify {target} queries.npy --json").out)[0]["neighbors"][0]
            assert (nearest["id"], nearest["distance"]) == (7, 0)


def test_images_in_named_columns_can_be_resized(nearvote):
    Path("rows.csv").write_text("a,b,c,d,label\n0,0,0,0,x\n9,9,9,9,y\n")
    nearvote("build rows.csv --out index --shape 2x2 --size 1 --k 1")
    assert Index.open("index").classify(np.full((1, 2, 2), 8, np.uint8)).labels.tolist() == ["y"]
