"""The layouts that people download: each is read rightly, or stops with the option that decides."""

import json
import logging
import os

import numpy as np
import pytest

from nearvote.contract import DatasetError, InvalidInputError
from nearvote.datasets import load, splits
from nearvote.index import Index
from tests.datasets.writers import check, write, write_parquet, write_pictures

LABELS = ["owl", "fox", "owl", "owl", "fox", "fox"]
NESTED = ["Bread/1.png", "Fruit/Apple/Gala/1.png", "Fruit/Apple/Pink/1.png", "Fruit/Lime/1.png"]


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def six(folder, pattern):
    return write_pictures(folder, *(pattern.format(at) for at in range(6)))


def rows(pattern, labels=LABELS):
    return [pattern.format(at, label) for at, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("how", "labels"),
    [
        ("top", ["Bread", "Fruit", "Fruit", "Fruit"]),
        ("leaf", ["Bread", "Gala", "Pink", "Lime"]),
        ("path", ["Bread", "Fruit/Apple/Gala", "Fruit/Apple/Pink", "Fruit/Lime"]),
    ],
)
def test_nested_folders_need_label_from_and_the_index_remembers_it(tmp_path, how, labels):
    images = write_pictures(tmp_path, *(f"train/{name}" for name in NESTED), *(f"val/{name}" for name in NESTED[1:]))
    with pytest.raises(DatasetError, match=r"--label-from: top gives 2 .* leaf gives 4"):
        load(tmp_path)
    check(found := load(tmp_path, label_from=how), images[:4], labels)
    check(found.validation(), images[4:], labels[1:])
    check(load(tmp_path, "val", like=Index.build(found, k=1).info()), images[4:], labels[1:])


@pytest.mark.parametrize(
    "names",
    [
        ["bus/1.png", "train/steam/1.png", "train/diesel/1.png"],
        ["owl/1.png", "fox/1.png", "copy/owl/1.png"],
        ["owl/1.png", "fox/1.png", "Test/1.png"],
        ["train/north/owl/1.png", "train/north/fox/1.png", "train/south/owl/1.png", "train/south/fox/1.png"],
    ],
)
def test_folders_that_can_be_read_in_two_ways(tmp_path, names):
    write_pictures(tmp_path, *names)
    with pytest.raises(DatasetError, match="--label-from"):
        load(tmp_path)
    assert len(load(tmp_path, label_from="top")) == len(names)


@pytest.mark.parametrize(
    "other", ["dev/owl/1.png", "eval/fox/1.png", "test/1.png", "test/test/1.png", "test/unknown/1.png", "cover.png"]
)
def test_no_picture_is_left_out_unnamed(tmp_path, caplog, other):
    images = write_pictures(tmp_path, "train/fox/1.png", "train/owl/1.png", other)
    check(load(tmp_path), images[:2], ["fox", "owl"])
    assert f"Left out '{other.partition('/')[0]}" in caplog.text


def test_splits_inside_the_classes(tmp_path):
    images = write_pictures(tmp_path, "fox/train/1.png", "owl/Train/1.png", "fox/test/1.png", "owl/test/1.png")
    check(load(tmp_path), images[:2], ["fox", "owl"])
    check(load(tmp_path, "test"), images[2:], ["fox", "owl"])


def test_a_wrapper_with_a_picture_of_its_own_is_no_class(tmp_path):
    images = write_pictures(tmp_path, "Images/fox/1.png", "Images/owl/1.png", "Images/overview.png")
    check(load(tmp_path), images[:2], ["fox", "owl"])


RECORDS = [{"file_name": f"images/p{at}.png", "label": label} for at, label in enumerate(LABELS)]
LABEL_FILES = {
    "ids.csv": lines("image_id,breed", *rows("p{},{}")),
    "bare.csv": lines(*rows("p{},{}")),
    "list.txt": lines(*rows("images/p{}.png {}")),
    "slash.tsv": lines(*rows("/images/p{}.png\t{}")),
    "elsewhere.csv": lines("path,label", *rows("C:\\Users\\me\\images\\p{}.png,{}")),
    "hot.csv": lines(
        "filename, owl, fox", *rows("p{}.png, {}", ["1, 0" if one == "owl" else "0, 1" for one in LABELS])
    ),
    "metadata.jsonl": lines(*map(json.dumps, RECORDS)),
    "lines.json": lines(*map(json.dumps, RECORDS)),
    "records.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "labels": [list(record.values()) for record in RECORDS]}),
    "map.json": json.dumps({f"p{at}": label for at, label in enumerate(LABELS)}),
    "studio.json": json.dumps(
        [
            {"id": at, "data": {"image": f"/data/local-files/?d=images/p{at}.png"}, "result": [{"choices": [label]}]}
            for at, label in enumerate(LABELS)
        ]
    ),
    "columns.json": json.dumps({"image": rows("p{}.png"), "label": LABELS}),
    "frame.json": json.dumps({"image": dict(enumerate(rows("p{}.png"))), "label": dict(enumerate(LABELS))}),
    "from r.txt": lines('"file" "label"', *(f'"{at + 1}" "p{at}.png" "{one}"' for at, one in enumerate(LABELS))),
    "labels.parquet": None,
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_a_label_file_beside_the_pictures(tmp_path, name):
    images = six(tmp_path, "images/p{}.png")
    write(tmp_path / "README.txt", "Pictures such as p0.png")
    if content := LABEL_FILES[name]:
        write(tmp_path / name, content)
    else:
        write_parquet(tmp_path / name, {"id": rows("p{}"), "kind": LABELS})
    for source in (tmp_path, tmp_path / name):
        check(found := load(source), images, LABELS)
        assert found.names.tolist() == rows("images/p{}.png")


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.mat", "labels.txt", "labels.json"])
@pytest.mark.parametrize("folder", ["images", "scans"])
def test_a_label_file_that_labels_nothing_is_named(tmp_path, folder, name):
    six(tmp_path, folder + "/p{}.png")
    write(tmp_path / name, lines(*LABELS))
    with pytest.raises(DatasetError, match=name):
        load(tmp_path)
    assert set(load(tmp_path, label_from="top").labels) == {folder}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "owl\nfox\n"),
        ("train.csv", "id,kind\n1,owl\n2,fox\n"),
        ("export.xml", '<image name="p1.png"><tag name="owl"/></image>'),
        ("labels.npy", "?"),
    ],
)
def test_a_label_file_that_is_not_understood_is_not_passed_over(tmp_path, name, content):
    write_pictures(tmp_path, "part1/p1.png", "part2/p2.png")
    write(tmp_path / name, content)
    with pytest.raises(DatasetError, match=name):
        load(tmp_path)


def test_notes_and_lists_of_classes_are_no_label_files(tmp_path):
    images = write_pictures(tmp_path, "fox/0.png", "fox/1.png", "owl/0.png", "owl/1.png")
    notes = {"labels.txt": "fox\nowl", "ids.csv": "id,name\n0,fox\n1,owl", "source.txt": "A zoo", "info.json": "{}"}
    for name, content in notes.items():
        write(tmp_path / name, content)
    check(load(tmp_path), images, ["fox", "fox", "owl", "owl"])


def test_splits_without_labels_are_not_classes(tmp_path):
    write_pictures(tmp_path, "train/cat.0.jpg", "train/dog.0.jpg", "test1/1.jpg")
    with pytest.raises(DatasetError, match="no labels"):
        load(tmp_path)


def test_a_competition(tmp_path, caplog):
    images = write_pictures(tmp_path, *rows("train_images/{}.png"), "test_images/0.png", "test_images/7.png")
    write(tmp_path / "train.csv", lines("id_code,diagnosis", *rows("{},{}", [0, 1, 2] * 2)))
    write(tmp_path / "test.csv", lines("id_code", 0, 7))
    write(tmp_path / "sample_submission.csv", lines("id_code,diagnosis", "0,0", "7,0"))
    write(tmp_path / "label_map.json", '{"0": "none", "1": "mild", "2": "grave"}')
    check(load(tmp_path), images[:6], [0, 1, 2] * 2)
    assert splits(tmp_path) == splits(tmp_path / "train.csv") == ("train",)
    assert "'test_images/'" in caplog.text


def test_a_test_table_without_the_labels_is_no_split(tmp_path):
    images = write_pictures(tmp_path, *rows("train/p{}.png"), "test/q.png")
    write(tmp_path / "train.csv", lines("image_name,age,diagnosis", *rows("p{},40,{}")))
    write(tmp_path / "test.csv", lines("image_name,age", "q,50"))
    for source in (tmp_path, tmp_path / "train.csv"):
        check(load(source, label_column="diagnosis"), images[:6], LABELS)
        assert splits(source, label_column="diagnosis") == ("train",)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("a,owl\nb,fox\nc,owl\n", "d,owl\ne,owl\n"),
        ("file,owl,fox,bee\na,1,0,0\nb,0,1,0\nc,0,0,1\n", "file,owl,fox\nd,1,0\ne,1,0\n"),
    ],
)
def test_a_split_may_lack_a_header_or_a_class(tmp_path, train, val):
    images = write_pictures(tmp_path, *(f"images/{name}.png" for name in "abcde"))
    write(tmp_path / "val.csv", val)
    for source in (write(tmp_path / "train.csv", train), tmp_path):
        check(load(source, "val"), images[3:], ["owl", "owl"])


def test_a_split_folder_that_repeats_its_name_is_no_class(tmp_path):
    write_pictures(tmp_path, "asl_train/asl_train/a/1.png", "asl_train/asl_train/b/1.png", "asl_test/asl_test/a.png")
    assert splits(tmp_path) == ("train",)


def test_ids_find_neither_masks_nor_their_own_metadata(tmp_path):
    images = six(tmp_path, "images/p{}.png")
    six(tmp_path, "annotations/trimaps/p{}.png")
    table = write(tmp_path / "annotations/list.txt", lines(*rows("p{} {} 1 1", [0, 1] * 3)))
    with pytest.raises(DatasetError, match="--root"):
        load(table, label_column=1)
    check(load(table, label_column=1, root=tmp_path), images, [0, 1] * 3)


def test_a_picture_that_is_missing_is_not_taken_from_another_split(tmp_path):
    write_pictures(tmp_path, "train/1.png", "test/1.png", "test/2.png")
    with pytest.raises(ValueError, match=r"2\.png"):
        load(write(tmp_path / "train.csv", "file,label\n1.png,a\n2.png,b\n")).images  # noqa: B018


def test_pictures_in_two_folders_with_two_suffixes(tmp_path):
    images = write_pictures(tmp_path, "one/a.png", "two/b.jpg")
    check(load(write(tmp_path / "t.csv", "id,label\na,x\nb,y\n")), images, ["x", "y"])
    with pytest.raises(DatasetError, match=r"its folders or from .*t\.csv"):
        load(tmp_path)


def test_deep_paths_with_a_leading_slash(tmp_path):
    images = write_pictures(tmp_path, "a/b/c/d/e/1.png", "a/2.png")
    check(load(write(tmp_path / "t.csv", "/a/b/c/d/e/1.png,x\n/a/2.png,y\n")), images, ["x", "y"])


def test_root_and_image_column(tmp_path):
    images = write_pictures(tmp_path / "far", "a.png", "b.png", "c.png", "d.png")
    table = write(tmp_path / "meta/lists/t.csv", "before,after,label\na.png,c.png,x\nb.png,d.png,y\n")
    with pytest.raises(DatasetError, match="--image-column"):
        load(table)
    with pytest.raises(DatasetError, match="--root"):
        load(table, image_column="after")
    check(found := load(table, image_column="after", root=tmp_path / "far"), images[2:], ["x", "y"])
    assert found.names.tolist() == ["c.png", "d.png"]
    assert found.choices == {"image_column": "after", "label_column": "label"}


def test_paths_with_spaces_in_a_list(tmp_path):
    names = ["red fox/a b.png", "red fox/2.png", "owl/1.png", "owl/2.png", "owl/3.png"]
    images = write_pictures(tmp_path, *names)
    check(load(write(tmp_path / "t.txt", lines(*(f"{n} {len(n) > 9:d}" for n in names)))), images, [1, 1, 0, 0, 0])


def test_a_table_in_each_split_names_its_pictures_apart(tmp_path):
    images = write_pictures(tmp_path, "train/0.png", "valid/0.png")
    for split in ("train", "valid"):
        write(tmp_path / split / "_classes.csv", "filename, owl, fox\n0.png, 0, 1\n")
    check(found := load(tmp_path, "val"), images[1:], ["fox"])
    assert found.names.tolist() == ["valid/0.png"]


def test_one_table_for_the_folders_of_all_splits(tmp_path):
    images = write_pictures(tmp_path, "train/0.png", "test/0.png", "train/1.png")
    write(tmp_path / "metadata.csv", "file_name,label\ntrain/0.png,a\ntest/0.png,b\ntrain/1.png,c\n")
    check(load(tmp_path), images[::2], ["a", "c"])
    check(load(tmp_path, "test"), images[1:2], ["b"])


def test_a_table_that_only_repeats_the_folders_is_no_rival(tmp_path):
    images = write_pictures(tmp_path, "fox/1.png", "owl/1.png")
    write(tmp_path / "all.csv", "path,label\nfox/1.png,fox\nowl/1.png,owl\n")
    check(load(tmp_path), images, ["fox", "owl"])


def test_a_list_of_paths_alone_takes_its_labels_from_their_folders(tmp_path):
    images = write_pictures(tmp_path, "images/fox/1.png", "images/owl/1.png", "images/owl/2.png")
    table = write(tmp_path / "train.txt", "images/fox/1.png\nimages/owl/1.png\n")
    with pytest.raises(DatasetError, match="--label-from"):
        load(table)
    for how in ("top", "leaf", "path"):
        check(load(table, label_from=how), images[:2], ["fox", "owl"])


COCO = json.dumps({"images": [{"file_name": "p0.png"}], "annotations": [{"bbox": [0, 0, 1, 1]}]})


@pytest.mark.parametrize(
    ("pictures", "files"),
    [
        (
            ["train/images/p0.png", "valid/images/p1.png"],
            {"train/labels/p0.txt": "0 .5 .5 1 1", "valid/labels/p1.txt": ""},
        ),
        (["obj/p0.png"], {"obj/p0.txt": "0 .5 .5 1 1"}),
        (["JPEGImages/p0.png", "SegmentationClass/p0.png"], {"Annotations/p0.xml": "<annotation/>"}),
        (["images/p0.png", "masks/p0.png"], {}),
        (["train_images/p0.png", "train_masks/p0.png"], {}),
        (["input/p0.png", "gt/p0.png"], {}),
        (["original/p0.png", "ground_truth/p0.png"], {}),
        (["p0.png"], {"metadata.jsonl": '{"file_name": "p0.png", "objects": {"bbox": [[1, 2, 3, 4]], "kind": [0]}}'}),
        (["train/p0.png"], {"train/_annotations.coco.json": COCO}),
        (
            ["train2017/p0.png", "val2017/p0.png"],
            {f"annotations/{k}_train2017.json": COCO for k in ("instances", "captions")},
        ),
        (["train/p0.png"], {"train/_annotations.csv": "filename,class,xmin\np0.png,a,1\np0.png,b,3\n"}),
    ],
)
def test_layouts_that_are_not_for_classifying(tmp_path, pictures, files):
    write_pictures(tmp_path, *pictures)
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(DatasetError, match="not for classifying"):
        load(tmp_path)


def test_masks_inside_classes_are_not_references(tmp_path, caplog):
    images = write_pictures(tmp_path, "a/images/1.png", "b/images/1.png", "a/masks/1.png", "b/masks/1.png")
    check(load(tmp_path), images[:2], ["a", "b"])
    assert "'a/masks/', 'b/masks/'" in caplog.text


def test_no_file_is_read_twice_and_none_blocks(tmp_path, caplog):
    images = write_pictures(tmp_path, "set/a/1.png", "set/b/1.png", "outside.png")
    for link, target in {"a/up": "..", "a/top": "../..", "a/b": "../b", "a/0.png": "../b/1.png"}.items():
        (tmp_path / "set" / link).symlink_to(target)
    (tmp_path / "set/b/2.png").symlink_to(tmp_path / "outside.png")
    os.mkfifo(tmp_path / "set/a/2.png")
    check(load(tmp_path / "set"), images, ["a", "b", "b"])
    assert all(name in caplog.text for name in ("a/0.png", "a/2.png", "a/up/"))
    with pytest.raises(InvalidInputError, match="a pipe, socket or device"):
        len(load(write(tmp_path / "t.csv", "set/a/1.png,x\nset/a/2.png,y\n")).images)


def test_paired_links_are_walked_once(tmp_path):
    for level in range(25):
        (tmp_path / f"{level}").mkdir()
        for name in "xy":
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    write_pictures(tmp_path, "25/1.png", "set/b/1.png")
    (tmp_path / "set/a").symlink_to("../0")
    assert load(tmp_path / "set").labels.tolist() == ["a", "b"]


def test_every_load_says_what_it_read(tmp_path, caplog):
    six(tmp_path, "images/p{}.png")
    write(tmp_path / "t.csv", lines("file,label,age", *rows("p{}.png,{},3")[:5]))
    with caplog.at_level(logging.INFO):
        load(tmp_path)
    (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert all(part in line for part in ("5 images", "2 classes ('fox', 'owl')", "'label' of t.csv", "p5.png", "'age'"))


def test_the_grocery_store_data_set(data_dir):
    if not (grocery := data_dir / "grocery").is_dir():
        pytest.skip("needs the Grocery Store data set")
    with pytest.raises(DatasetError, match=r"--label-from.*leaf gives 81"):
        load(grocery)
    for split in ("train", "val", "test"):
        folders = load(grocery, split, label_from="leaf")
        listed = load(grocery / "train.txt", split, class_names=grocery / "classes.csv")
        assert sorted(zip(folders.names, folders.labels, strict=True)) == sorted(
            zip(listed.names, listed.labels, strict=True)
        )
    coarse = load(grocery / "train.txt", label_column=2, class_names=grocery / "classes.csv")
    assert (len(np.unique(coarse.labels)), coarse.labels[0]) == (43, "Apple")
