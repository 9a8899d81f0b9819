"""Which column is what, the names of classes, and the limits on text."""

import json
import sys

import numpy as np
import pytest

from nearvote.contract import DatasetError, LimitError
from nearvote.datasets import load
from nearvote.index import Index
from tests.datasets.writers import check, write, write_parquet, write_pictures

VECTORS = np.random.default_rng(0).normal(size=(4, 3)).round(3)


def table(tmp_path, header, *columns):
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    return write(tmp_path / "t.csv", "\n".join([header] * bool(header) + rows))


@pytest.mark.parametrize(
    ("header", "columns", "labels"),
    [
        ("label,400,410,420", ["abab", *VECTORS.T], "abab"),
        ("sample_id,width,depth,mass,label", [[7, 9, 3, 1], *VECTORS.T, "abab"], "abab"),
        ("label,row,col,z", ["abab", *VECTORS.T], "abab"),
        ("a,b,c,target", [*VECTORS.T, [5, 5, 5, 7]], [5, 5, 5, 7]),
        ("a,b,c,Outcome", [*VECTORS.T, [0, 1, 1, 0]], [0, 1, 1, 0]),
        ("", [*VECTORS.T, "abab"], "abab"),
        ("a,b,c,fold,target", [*VECTORS.T, [0, 0, 1, 1], [5, 7, 5, 7]], [5, 7, 5, 7]),
        ("a,b,c,label", [*VECTORS.T, ["train", "test"] * 2], ["train", "test"] * 2),
        ("a,b,c,fold,label", [*VECTORS.T, [0, 0, 1, 1], "abab"], "abab"),
        ("label,a,b,c", [[1, 2, 3, 4], "abab", *VECTORS.T], "abab"),  # R's row names have no header
        ("a,b,c", [*VECTORS.T, "abab"], "abab"),
    ],
)
def test_tables_with_one_sane_reading(tmp_path, header, columns, labels):
    check(load(table(tmp_path, header, *columns)), VECTORS, list(labels))


@pytest.mark.parametrize(
    ("header", "columns", "message", "options"),
    [
        ("kind,400,410,420", ["abab", *VECTORS.T], "--header", {"header": True}),
        ("no,a,b,c,label", [range(4), *VECTORS.T, "abab"], "number the rows", {"name_column": "no"}),
        ("label,a,b,c,mass", ["abab", *VECTORS.T, ["5 kg"] * 4], "'mass' could be", {"attribute_columns": ["mass"]}),
        ("label,a1,a2,a3,mass", ["abab", *VECTORS.T, ["5%"] * 4], "--vector-column", {"vector_column": "a*"}),
        ("site,a,b,c,class", ["xxyy", *VECTORS.T, "abab"], "'site', 'class'", {"label_column": "class"}),
    ],
)
def test_tables_with_two(tmp_path, header, columns, message, options):
    path = table(tmp_path, header, *columns)
    with pytest.raises(DatasetError, match=message):
        load(path)
    check(found := load(path, **options), VECTORS, list("abab"))
    check(load(path, like=Index.build(found, k=1).info()), VECTORS, list("abab"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id_code,diagnosis\na1,0\nb2,1\nc3,0\n", "--image-column"),
        ("a1,0\nb2,1\nc3,0\n", "--label-column"),
        ("image_id,age,label\na1,30,x\nb2,40,y\n", "seems to name pictures"),
        ("label,serial,a,b\n" + "".join(f"x,{at * 7},.5,1.5\n" for at in range(5)), "number the rows"),
        ("text,a,b\n" + "".join(f"photo {at},.5,1.5\n" for at in range(5)), "--label-column"),
        ("sex,height,grade\n0,1.5,3\n1,1.6,4\n0,1.7,4\n1,1.8,3\n", "--label-column"),
        ("a,b,label\nNA,NA,x\n1.5,2,x\n1.2,3,y\n1.3,3,y\n", "line 2 .* holds 'NA'"),
        ("?,?,x\n1.5,2,x\n1.2,3,y\n1.3,3,y\n", r"line 1 .* holds '\?'"),
        ("a,b,kind\n?,?,x\n1.5,2,x\n1.2,3,y\n1.3,3,y\n", r"line 2 .* holds '\?'"),
        ("a,b,label\n1.5,NA,x\n1.2,NA,y\n1.3,1,y\n", "'b' could be a coordinate"),
        ("a,b\n5,3,x\n7,3,y\n6,2,x\n", "one cell short"),
        ("id,a,b\n1,5,3,x\n2,7,3,y\n3,6,2,x\n", "one cell short"),
        ('label,a,mass\nx,0.5,"1,066.1"\n', "thousands"),
        ('label,embedding\nx,"[0.5 0.25 ... 0.5]"\n', "lacks values"),
    ],
)
def test_what_is_not_the_data_is_never_indexed(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        load(write(tmp_path / "t.csv", text))


@pytest.mark.parametrize("columns", [("product", "category"), ("sku", "store")])
def test_two_columns_of_text_beside_embeddings(tmp_path, columns):
    first, second = columns
    path = write_parquet(tmp_path / "t.parquet", {"embedding": list(VECTORS), first: [*"pqrs"], second: [*"aabb"]})
    with pytest.raises(DatasetError, match=f"'{first}', '{second}'.*--label-column"):
        load(path)
    info = Index.build(load(path, label_column=first), k=1).info()
    check(load(path, like=info), VECTORS, [*"pqrs"])
    check(load(table(tmp_path, "label,a,b,c", "pqrs", *VECTORS.T), like=info), VECTORS, [*"pqrs"])


def test_attributes_and_groups_follow_their_rows(tmp_path):
    text = "label,a,b,store,aisle,shot,split\nx,.5,1,oslo,3,7,train\nx,.5,2,rome,4,7,test\ny,.5,3,,,8,train\n"
    found = load(write(tmp_path / "t.csv", text), attribute_columns=["store", "Aisle"], group_column="shot")
    check(found, np.array([[0.5, 1], [0.5, 3]]), ["x", "y"])
    assert {name: values.tolist() for name, values in found.attributes.items()} == {
        "store": ["oslo", None],
        "aisle": [3, None],
    }
    assert found.groups.tolist() == [7, 8]
    assert json.loads(json.dumps(found.choices)) == {
        "label_column": "label",
        "attribute_columns": ["store", "aisle"],
        "group_column": "shot",
    }


def test_a_test_split_without_the_label_column_does_not_take_another(tmp_path):
    write(tmp_path / "train.csv", "label,site,a,b\nx,u,.5,1\n")
    write(tmp_path / "test.csv", "site,a,b\nu,.5,1\n")
    with pytest.raises(DatasetError, match="no column 'label'"):
        load(tmp_path, "test")


def test_test_pixels_without_labels_name_the_missing_column(tmp_path):
    header, row = ",".join(f"pixel{at}" for at in range(9)), "0," * 8 + "0"
    write(tmp_path / "train.csv", f"label,{header}\n7,{row}\n")
    write(tmp_path / "test.csv", f"{header}\n{row}\n")
    with pytest.raises(DatasetError, match="no one column 'label'"):
        load(tmp_path, "test")


def test_a_blank_column_is_not_the_names(tmp_path):
    assert load(table(tmp_path, "name,label,a,b,c", [""] * 4, "abab", *VECTORS.T)).names is None


NAMES = ["tench, a fish", "red fox", "owl"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "tench, a fish\nred fox\nowl\n"),
        ("n.txt", "0 tench, a fish\n1 red fox\n2 owl\n3 bee\n"),
        ("n.tsv", "2\towl\n1\tred fox\n0\ttench, a fish\n"),
        ("n.csv", 'name,id,kind,kind id\n"tench, a fish",0,fish,0\nred fox,1,beast,1\nowl,2,beast,1\n'),
        ("n.csv", 'name\n"tench, a fish"\nred fox\nowl\n'),
        ("n.json", json.dumps(NAMES)),
        ("n.json", json.dumps({"id2label": dict(enumerate(NAMES))})),
        ("n.json", json.dumps({name: at for at, name in enumerate(NAMES)})),
        (None, dict(enumerate(NAMES))),
    ],
)
def test_class_names(tmp_path, name, content):
    path = table(tmp_path, "label,a,b,c", [2, 0, 1, 2], *VECTORS.T)
    found = load(path, class_names=write(tmp_path / name, content) if name else content)
    check(found, VECTORS, np.array(NAMES)[[2, 0, 1, 2]])
    info = Index.build(found, k=1).info()
    for labels in ([1] * 4, ["red fox"] * 4):
        check(load(table(tmp_path, "label,a,b,c", labels, *VECTORS.T), like=info), VECTORS, ["red fox"] * 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,tench,fish\n2,fox,beast\n", "could be column 1 .* or column 2"),
        ("a\nb\nc\nd\n", "counted from 0 .* or counted from 1"),
        ("0,a\n1,b\n", "no name for the label '2'"),
    ],
)
def test_class_names_are_not_guessed(tmp_path, content, message):
    with pytest.raises(DatasetError, match=message):
        load(table(tmp_path, "label,a,b,c", [1, 2, 1, 2], *VECTORS.T), class_names=write(tmp_path / "n.txt", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("n.json", content) for content in ("6", "null", '{"id2label": 1}', "[]")),
        *(("n.csv", content) for content in ("\x1e", "id,name\n0,\n1,\n", "id\n0\n1\n")),
    ],
)
def test_files_that_hold_no_class_names(tmp_path, name, content):
    with pytest.raises(DatasetError, match="no name for the label"):
        load(table(tmp_path, "label,a,b,c", [1, 0, 1, 0], *VECTORS.T), class_names=write(tmp_path / name, content))


def test_class_names_tell_which_column_holds_the_labels(tmp_path):
    images = write_pictures(tmp_path, *(f"{at}.png" for at in range(5)))
    path = write(tmp_path / "train.txt", "0.png 0 0\n1.png 0 1\n2.png 1 2\n")
    write(tmp_path / "val.txt", "3.png 0 1\n4.png 0 0\n")
    with pytest.raises(DatasetError, match="column 1, column 2"):
        load(path)
    check(found := load(path, class_names=dict(enumerate("abc"))), images[:3], [*"abc"])
    check(found.validation(), images[3:], [*"ba"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv.gz", lambda: "label,a,b\nx,1,2\n" + ",,\n" * 12_000_000),
        ("t.csv", lambda: "\n" * 1_100_000 + "label,a,b\nx,1,2\n"),
        ("t.csv", lambda: "1," * 5_000_000),
        ("t.csv", lambda: "1," * 500_000),
        ("t.csv", lambda: "label,a,b\n" + "x,1,2\n" * 100 + "y" * 100_000 + ",1,2\n"),
    ],
)
def test_text_past_a_limit_is_refused(tmp_path, name, content):
    with pytest.raises(LimitError, match="limit"):
        load(write(tmp_path / name, content()))


def test_long_cells(tmp_path):
    with pytest.raises(DatasetError):
        load(write(tmp_path / "t.csv", f"label,v\na,{' '.join(['1' * 500] * 3)} x\n"))
    wide = np.random.default_rng(0).normal(size=(2, 8192))
    check(load(table(tmp_path, "label,v", "ab", [f'"{row}"' for row in wide.tolist()])), wide, ["a", "b"])


def test_one_long_label_is_paid_for_once(tmp_path):
    labels = load(write(tmp_path / "t.csv", "label,a,b\n" + "x,1,2\n" * 1000 + "y" * 1000 + ",1,2\n")).labels
    assert labels[-1] == "y" * 1000
    assert labels.nbytes < 10_000


def test_arrow_reads_numbers_without_pandas(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    columns = {"a": np.float32([1.5]), "b": np.float32([2]), "label": ["x"]}
    check(load(write_parquet(tmp_path / "t.parquet", columns)), np.float32([[1.5, 2]]), ["x"])
