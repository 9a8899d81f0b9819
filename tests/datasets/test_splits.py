"""What keeps a table's test rows apart from its training rows, and their coordinates alike."""

import numpy as np
import pytest

from nearvote.contract import DatasetError
from nearvote.datasets import load, splits
from tests.datasets.writers import as_text, check, encoded, noise, write, write_parquet, write_pictures

VECTORS = np.arange(10).reshape(5, 2) + 0.5
LABELS = np.array(["a", "b", "b", "a", "b"])
MARKS = ["train", "test", "train", "val", "test"]
ROWS = {"train": [0, 2], "val": [3], "test": [1, 4]}


def write_table(path, columns):
    if path.suffix == ".parquet":
        write_parquet(path, {header: list(values) for header, values in columns.items()})
    else:
        write(path, as_text([list(columns), *([*map(str, row)] for row in zip(*columns.values(), strict=True))]))
    return path


def table(**extra):
    return {"width": VECTORS[:, 0], "depth": VECTORS[:, 1], "label": LABELS.tolist(), **extra}


@pytest.fixture(params=[".csv", ".parquet"])
def suffix(request):
    return request.param


@pytest.mark.parametrize(
    "column",
    [{"split": MARKS}, {"part": MARKS}, {"Usage": ["Training", "PublicTest", "Training", "validation", "PrivateTest"]}],
)
def test_a_column_divides_a_table_into_splits(tmp_path, suffix, column):
    path = write_table(tmp_path / f"all{suffix}", table(**column))
    assert splits(path) == splits(tmp_path) == ("train", "val", "test")
    for split, rows in ROWS.items():
        check(load(path, split), VECTORS[rows], LABELS[rows])
    check(load(path, "test", limit=1), VECTORS[[1]], LABELS[[1]])


def test_marks_may_be_the_labels_or_have_no_header(tmp_path):
    path = write_table(tmp_path / "all.csv", table(part=MARKS))
    check(load(path, label_column="part"), VECTORS, MARKS)
    images = write_pictures(tmp_path, "1.png", "2.png", "3.png")
    check(load(write(tmp_path / "t.csv", "TRAIN,1.png,a\nTEST,2.png,a\nTRAIN,3.png,b\n")), images[::2], ["a", "b"])


def test_lists_of_each_splits_pictures_are_no_classes(tmp_path):
    images = write_pictures(tmp_path, "a/1.png", "b/2.png", "a/3.png")
    path = write(tmp_path / "t.json", '{"train": ["a/1.png", "b/2.png"], "test": ["a/3.png"]}')
    with pytest.raises(DatasetError, match="--label-from"):
        load(path)
    check(load(path, "test", label_from="leaf"), images[2:], ["a"])


def test_marked_pictures(tmp_path):
    names = [f"pictures/{at}.png" for at in range(5)]
    listed, held = write_pictures(tmp_path, *names), noise(5, 4, 4)
    write_table(tmp_path / "list.csv", {"path": names, "breed": LABELS, "split": MARKS})
    write_table(tmp_path / "held.parquet", {"image": map(encoded, held), "label": LABELS.tolist(), "split": MARKS})
    for split, rows in ROWS.items():
        check(found := load(tmp_path / "list.csv", split), listed[rows], LABELS[rows])
        assert found.names.tolist() == [names[row] for row in rows]
        check(load(tmp_path / "held.parquet", split), held[rows], LABELS[rows])


@pytest.mark.parametrize(
    "column",
    [{"split": [0, 1, 0, 2, 1]}, {"is_valid": [True, False] * 2 + [True]}, {"set": [*MARKS[:4], "spare"]}],
)
def test_marks_that_name_no_split_are_refused(tmp_path, suffix, column):
    with pytest.raises(DatasetError, match=f"'{min(column)}' seems to give each row's split"):
        load(write_table(tmp_path / f"all{suffix}", table(**column)))


@pytest.mark.parametrize("column", [{"split": ["test"] * 5}, {"set": list("vwxyz")}])
def test_a_column_that_divides_nothing_leaves_the_table_whole(tmp_path, suffix, column):
    check(load(write_table(tmp_path / f"all{suffix}", table(**column))), VECTORS, LABELS)


def test_marks_beside_a_test_file(tmp_path):
    write_table(tmp_path / "test.csv", table())
    write_table(tmp_path / "train.csv", table(split=["train"] * 4 + ["val"]))
    assert [len(load(tmp_path, split)) for split in ROWS] == [4, 1, 5]
    write_table(tmp_path / "train.csv", table(split=MARKS))
    with pytest.raises(DatasetError, match="two tables hold test rows"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("train", "test"), ("train/rows", "test/rows")])
def test_a_test_split_takes_its_columns_in_the_training_splits_order(tmp_path, suffix, names):
    for name, order in zip(names, (1, -1), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_table(tmp_path / f"{name}{suffix}", dict(list(table().items())[::order]))
    check(found := load(tmp_path, "test"), VECTORS, LABELS)
    assert found.columns == ("width", "depth")


def test_columns_are_taken_by_name(tmp_path, suffix):
    columns = {"Depth": VECTORS[:, 1], "age": range(5), "label": LABELS.tolist(), "Width": VECTORS[:, 0]}
    path = write_table(tmp_path / f"new{suffix}", columns)
    check(load(path, columns=["width", "depth"]), VECTORS, LABELS)
    with pytest.raises(DatasetError, match="no column of numbers called 'height'"):
        load(path, columns=["width", "height"])
