"""CSV and TSV, as people save them."""

import csv
import io
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearvote.contract import DatasetError, InvalidInputError
from nearvote.datasets import load, load_sample, splits
from nearvote.datasets.tables import arrow
from tests.datasets.writers import as_text, check, noise, pixel_rows, write, write_pictures

# Longer than the rows that the layout is read from, so that faults can lie beyond them.
IMAGES, LABELS = noise(90, 3, 4), np.arange(90) % 3
FLAT, ROWS = IMAGES.reshape(90, -1), pixel_rows(IMAGES, LABELS)

WAYS_OF_SAVING = {
    "clean": as_text,
    "semicolons": lambda rows: as_text(rows, ";"),
    "tabs": lambda rows: as_text(rows, "\t"),
    "spaces": lambda rows: as_text(rows, " "),
    "space after comma": lambda rows: as_text(rows, ", "),
    "byte-order mark": lambda rows: "\ufeff" + as_text(rows),
    "crlf": lambda rows: as_text(rows, end="\r\n"),
    "cr": lambda rows: as_text(rows, end="\r"),
    "no last line end": lambda rows: as_text(rows)[:-1],
    "blank lines": lambda rows: "\n" + as_text(rows, end="\n\n") + "  \n",
    "blank rows": lambda rows: as_text([*rows[:2], [""] * len(rows[0]), *rows[2:], [""] * len(rows[0])], ";"),
    "title": lambda rows: "Digits, scanned in 2024\n\n" + as_text(rows),
    "padded title": lambda rows: as_text([["Digits"] + [""] * (len(rows[0]) - 1), *rows]),
    "notes": lambda rows: "# made by us\nExported;2024-01-05\nRows;90\n" + as_text(rows, ";"),
    "sep line": lambda rows: "\ufeffsep=;\r\n" + as_text(rows, ";", "\r\n"),
    "header case": lambda rows: as_text([[f" {cell.title()} " for cell in rows[0]], *rows[1:]]),
    "trailing delimiter": lambda rows: as_text(rows, end=",\n"),
    "quotes": lambda rows: as_text([[f'"{cell}"' for cell in row] for row in rows]),
    "quotes after spaces": lambda rows: as_text([[f'"{cell}"' for cell in row] for row in rows], ", "),
    "data frame index": lambda rows: as_text([[str(at - 1) if at else "", *row] for at, row in enumerate(rows)]),
    "notes column": lambda rows: as_text([[*row, '"a,\nb"' if at else "notes"] for at, row in enumerate(rows)]),
    "extra number": lambda rows: as_text([[*row, "640" if at else "width"] for at, row in enumerate(rows)]),
    "columns reversed": lambda rows: as_text([row[::-1] for row in rows]),
    "two header rows": lambda rows: as_text([["", *["pixels"] * (len(rows[0]) - 1)], *rows]),
    "files joined": lambda rows: as_text([*rows[:-1], rows[0], rows[-1]]),
}


@pytest.fixture(params=["arrow", "rows"])
def _either_engine(request, monkeypatch):
    if request.param == "rows":
        monkeypatch.setattr(arrow, "read_clean_csv", lambda *_: None)


@pytest.mark.usefixtures("_either_engine")
@pytest.mark.parametrize("way", WAYS_OF_SAVING)
def test_pixel_rows_as_people_save_them(tmp_path, way):
    check(load(write(tmp_path / "t.csv", WAYS_OF_SAVING[way](ROWS)), shape=(3, 4)), IMAGES, LABELS)


@pytest.mark.parametrize("way", WAYS_OF_SAVING)
def test_picture_lists_as_people_save_them(tmp_path, way):
    names = ["img/b.png", "img/a.png", "img/c.png"]
    images = write_pictures(tmp_path, *names)
    rows = [["file", "label"], *map(list, zip(names, ["猫", "NA", "007"], strict=True))]
    check(found := load(write(tmp_path / "t.csv", WAYS_OF_SAVING[way](rows))), images, ["猫", "NA", "007"])
    assert found.names.tolist() == names


@pytest.mark.parametrize("way", ["clean", "title", "padded title", "sep line", "two header rows", "files joined"])
def test_lists_of_ids_as_people_save_them(tmp_path, way):
    images = write_pictures(tmp_path, "img/b.png", "img/a.png", "img/c.png")
    rows = [["image_id", "breed"], ["b", "owl"], ["a", "fox"], ["c", "owl"]]
    check(load(write(tmp_path / "t.csv", WAYS_OF_SAVING[way](rows))), images, ["owl", "fox", "owl"])


@pytest.mark.parametrize("way", ["clean", "semicolons", "byte-order mark", "blank lines", "blank rows", "title"])
def test_ordinary_files_take_the_fast_engine(tmp_path, monkeypatch, way):
    results, read = [], arrow.read_clean_csv
    monkeypatch.setattr(arrow, "read_clean_csv", lambda *args: results.append(read(*args)) or results[-1])
    load(write(tmp_path / "t.csv", WAYS_OF_SAVING[way](ROWS)))
    assert [result is not None for result in results] == [True]


@pytest.mark.parametrize("name", ["t.TSV", "t.txt", "t.csv.gz", "表 é.csv"])
def test_file_names(tmp_path, name):
    check(load(write(tmp_path / name, as_text(ROWS))), FLAT, LABELS)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("header", [None, "counting", "foreign"])
@pytest.mark.parametrize("real", [False, True])
def test_the_label_is_found_at_either_end(tmp_path, real, header, last):
    images, labels = IMAGES, LABELS
    if real:
        sample = load_sample("test")
        images, labels = sample.images[:60], np.unique(sample.labels[:60], return_inverse=True)[1]
    rows = pixel_rows(images, labels, bool(header), last)
    if header:
        foreign = [cell.replace("label", "Ziffer") for cell in rows[0]]
        rows[0] = foreign if header == "foreign" else list(map(str, range(len(rows[0]))))
    check(load(write(tmp_path / "t.csv", as_text(rows)), shape=images.shape[1:]), images, labels)


@pytest.mark.usefixtures("_either_engine")
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    "classes", [["猫", "狗", "鸟"], ["NA", "null", "nan"], ["007", "7", "8"], ["a b", "c;d", "#e"]]
)
def test_labels_stay_as_written(tmp_path, classes, header):
    labels = np.array(classes)[LABELS]
    path = write(tmp_path / "t.csv", as_text(pixel_rows(IMAGES, labels, header)))
    check(load(path), FLAT, labels)


@given(
    labels=st.lists(st.text("ab ,;\"'猫\t", min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    width=st.integers(1, 12),
)
def test_what_the_csv_module_writes_comes_back(tmp_path, labels, delimiter, quoting, width):
    vectors = np.random.default_rng(width).normal(size=(len(labels), width))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(pixel_rows(vectors, labels))
    check(load(write(tmp_path / "t.csv", text.getvalue())), vectors, labels)


@pytest.mark.usefixtures("_either_engine")
@pytest.mark.parametrize(
    ("text", "options", "vectors", "labels", "names"),
    [
        ("x;y;label\n0,5;1;a\n-2,25;3;b\n", {}, [[0.5, 1], [-2.25, 3]], "ab", None),
        ("id,x,y,species\n1,0.5,1,a\n2,2,3,b\n", {}, [[0.5, 1], [2, 3]], "ab", None),
        ("id,x,y,label\n1,0.5,1,a\n2,2,3,b\n", {"name_column": "ID"}, [[0.5, 1], [2, 3]], "ab", ["1", "2"]),
        ("class_id,x,y,class\n0,0.5,1,a\n1,2,3,b\n", {}, [[0.5, 1], [2, 3]], "ab", None),
        ("name,x,y,label\nu,0.5,1,a\nv,2,3,b\n", {}, [[0.5, 1], [2, 3]], "ab", ["u", "v"]),
        ("u,a,0.5,1\nv,b,2,3\n", {"name_column": 0, "label_column": "1"}, [[0.5, 1], [2, 3]], "ab", ["u", "v"]),
        ("7,0.5,8\n9,2,3\n", {"label_column": -1}, [[7, 0.5], [9, 2]], [8, 3], None),
        ('label,emb\na,"[0.5, 1]"\nb,"[2, 3e0]"\n', {}, [[0.5, 1], [2, 3]], "ab", None),
        ("emotion,pixels\n0,1 2 3 400\n1,5 6 7 8\n", {}, [[1, 2, 3, 400], [5, 6, 7, 8]], [0, 1], None),
        ("label,u,v\na,1 2,.5 4\nb,5 6,7 8\n", {"vector_column": "v"}, [[0.5, 4], [7, 8]], "ab", None),
    ],
)
def test_vectors_and_the_column_options(tmp_path, text, options, vectors, labels, names):
    found = load(write(tmp_path / "t.csv", text), **options)
    check(found, np.array(vectors, float), list(labels))
    assert (found.names if names is None else found.names.tolist()) == names


def test_whole_numbers_with_a_point_are_pixels(tmp_path):
    check(load(write(tmp_path / "t.csv", as_text(pixel_rows(IMAGES.astype(float), LABELS)))), FLAT, LABELS)


@pytest.mark.parametrize("line", [2, 3, 80])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: [*row[:5], "", *row[6:]], "'pixel4' holds ''"),
        (lambda row: [*row[:5], "n/a", *row[6:]], "'pixel4' holds 'n/a'"),
        (lambda row: [*row[:5], "inf", *row[6:]], "'pixel4' holds 'inf'"),
        (lambda row: ["", *row[1:]], "'label' is empty"),
        (lambda row: [row[0], *[""] * 12], "'pixel0' holds ''"),
        (lambda row: row[:5], "cells is 5, not 13"),
        (lambda row: [*row, "1"], "cells is 14"),
        (lambda row: ['"' + row[0], *row[1:]], "quote"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, line, change, message):
    rows = [change(row) if at == line else row for at, row in enumerate(ROWS, 1)]
    with pytest.raises(DatasetError, match=f"line {line} of .*{message}"):
        load(write(tmp_path / "t.csv", as_text(rows)))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "0 rows"),
        (as_text(ROWS[:1]), {}, "0 rows"),
        (as_text(ROWS).encode("utf-16"), {}, "not UTF-8"),
        (as_text([*ROWS, ["é", *ROWS[1][1:]]]).encode("latin-1"), {}, "not UTF-8"),
        (as_text([row[1:] for row in ROWS]), {}, "--label-column"),
        (as_text([row[1:] for row in ROWS[1:]]), {}, "--label-column"),
        (as_text([[str(at), *row] for at, row in enumerate(ROWS[1:])]), {}, "--label-column"),
        (as_text([*ROWS, ["Total", *ROWS[1][1:]]]), {}, "'Total', like a summary"),
        (as_text(ROWS), {"label_column": "klass"}, "no one column 'klass'. It has 'label'"),
        (as_text(ROWS), {"shape": (4, 4)}, "16 values, but these have 12"),
        ("class,target,x\na,b,1\n", {}, "'class', 'target'. Choose one with --label-column"),
        ("x;y;label\n1,234;1;a\n", {}, "1,234 could mark decimals or thousands"),
        ("0,1,2\n3,4,5\n", {}, "could be a header or data"),
        ("name,x,y,label\nu,1,2,a\nu,3,4,b\n", {"name_column": "name"}, "name 'u' 2 times"),
        ('label,emb\na,"[1, 2]"\nb,"[1, 2, 3]"\n', {}, "line 3 .* 3 values, the first 2"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, options, message):
    with pytest.raises(DatasetError, match=message):
        load(write(tmp_path / "t.csv", content), **options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["cat", "Cat", "dog"] * 30, "'cat' and 'Cat' count as two"), ([*"012" * 29, "0", "1", "?"], "because of '?'")],
)
def test_likely_slips_in_labels_are_reported(tmp_path, caplog, labels, message):
    check(load(write(tmp_path / "t.csv", as_text(pixel_rows(IMAGES, labels)))), FLAT, labels)
    assert message in caplog.text


def test_a_row_of_units_is_passed_over_and_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    check(
        load(write(tmp_path / "t.csv", "x,y,label\ncm,kg,\n0.5,1,a\n2,3,b\n")), np.array([[0.5, 1], [2, 3]]), ["a", "b"]
    )
    assert "line 2" in caplog.text


def test_unused_columns_are_reported(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        load(write(tmp_path / "t.csv", WAYS_OF_SAVING["extra number"](ROWS)))
    assert "Not using 'width'" in caplog.text


def test_files_that_differ_in_their_split_are_one_data_set(tmp_path):
    write(tmp_path / "mnist_train.csv", as_text(pixel_rows(IMAGES[:3], ["1", "2", "007"])))
    write(tmp_path / "mnist_test.csv", as_text(pixel_rows(IMAGES[3:5], ["1", "2"])))
    assert splits(tmp_path) == ("train", "test")
    check(load(tmp_path, "test"), FLAT[3:5], ["1", "2"])
    for split in ("train", "test"):
        check(load(tmp_path / "mnist_test.csv", split), FLAT[3:5], [1, 2])
    with pytest.raises(DatasetError, match="no test split"):
        load(tmp_path / "mnist_train.csv", "test")


@pytest.mark.parametrize(
    "text",
    [
        "train/1.png,a\ntrain/2.png,b\n",
        "a,train\\1.png\nb,.\\train\\2.png\n",
        "image,breed\n1.png,a\n2.png,b\n",
        "id,label\n1,a\n2,b\n",
        "path,label\n{root}/train/1.png,a\n{root}/train/2.png,b\n",
        "path,label\n{name}/train/1.png,a\n{name}/train/2.png,b\n",
    ],
)
def test_where_listed_pictures_lie(tmp_path, text):
    images = write_pictures(tmp_path, "train/1.png", "train/2.png", "test/1.png", "test/2.png")
    write(tmp_path / "train.csv", text.format(root=tmp_path, name=tmp_path.name))
    check(found := load(tmp_path / "train.csv"), images[:2], ["a", "b"])
    assert found.names.tolist() == ["train/1.png", "train/2.png"]


def test_a_list_in_each_split_folder(tmp_path):
    images = write_pictures(tmp_path, "train/1.png", "test/1.png")
    for split in ("train", "test"):
        write(tmp_path / split / "metadata.csv", f"file_name,label\n1.png,{split}ed\n")
    check(load(tmp_path, "test"), images[1:], ["tested"])


def test_listed_pictures_that_are_missing_or_could_be_in_two_places(tmp_path):
    write_pictures(tmp_path, "a/1.png", "b/1.png")
    for text, message in [
        ("a/1.png,x\na/2.png,y\n", r"a/2\.png: No such file"),
        ("c/1.png,x\n", "no picture 'c/1.png'"),
        ("1.png,x\n", "a/1.png or b/1.png"),
        ("a/1.png,x\na/1.png,y\n", "2 times"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            len(load(write(tmp_path / "t.csv", text)).images)
