import numpy as np
import pyarrow as pa
import pytest

from nearvote.contract import DatasetError, InvalidInputError
from nearvote.datasets import load, splits
from nearvote.datasets.readers import parquet
from tests.datasets.writers import check, encoded, image_column, noise, write, write_parquet, write_pictures

IMAGES, LABELS = noise(6, 5, 7, 3), [0, 0, 1, 1, 2, 2]
FILES, CLASSES = [encoded(image) for image in IMAGES], ["cat", "ant", "bee"]
NAMED = np.array(CLASSES)[LABELS]
VECTORS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        ("train-00000-of-00002-3f9a.parquet", "train-00001-of-00002-b71c.parquet", "test-00000-of-00001-0e.parquet"),
        ("default/train/0000.parquet", "default/train/0001.parquet", "default/test/0000.parquet"),
        ("train/part-9.parquet", "train/part-10.parquet", "test/part-0.parquet"),
    ],
)
def test_a_hugging_face_export_in_shards(tmp_path, monkeypatch, names):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 1)
    for name, rows in zip(names, (slice(0, 3), slice(3, 6), slice(1, 2)), strict=True):
        paths = [f"{at}.png" for at in range(6)][rows]
        columns = {"image": image_column(FILES[rows], paths), "label": LABELS[rows]}
        write_parquet(tmp_path / name, columns, CLASSES)
    assert splits(tmp_path) == ("train", "test")
    check(load(tmp_path, threads=1), IMAGES, NAMED)
    check(load(tmp_path, "test"), IMAGES[1:2], NAMED[1:2])
    check(found := load(tmp_path, limit=3), IMAGES[::2], CLASSES)
    assert found.names.tolist() == ["0.png", "2.png", "4.png"]


def test_a_missing_shard_is_reported(tmp_path, caplog):
    write_parquet(tmp_path / "train-00000-of-00003.parquet", {"image": FILES, "label": LABELS})
    check(load(tmp_path), IMAGES, LABELS)
    assert "1 of the 3 shards" in caplog.text


def test_classes_named_by_digits_are_integers_and_strings_stay_strings(tmp_path):
    columns = {"img": image_column(FILES), "coarse_label": [0] * 6}
    found = load(write_parquet(tmp_path / "a.parquet", {**columns, "label": LABELS}, ["7", "8", "9"]))
    check(found, IMAGES, [7, 7, 8, 8, 9, 9])
    assert found.names is None
    check(load(write_parquet(tmp_path / "b.parquet", {**columns, "fine_label": [*"778899"]})), IMAGES, [*"778899"])


def test_pictures_that_the_table_only_points_to(tmp_path):
    images = write_pictures(tmp_path, "img/1.png", "img/2.png")
    paths = ["img/1.png", "img/2.png"]
    for column in (paths, image_column([None, None], paths)):
        write_parquet(tmp_path / "t.parquet", {"image": column, "label": [1, 0]})
        check(found := load(tmp_path), images, [1, 0])
        assert found.names.tolist() == paths


@pytest.mark.parametrize(
    "column",
    [
        pa.array(list(VECTORS)),
        pa.array(list(VECTORS), pa.large_list(pa.float32())),
        pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 4),
        pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
    ],
)
def test_an_embedding_column(tmp_path, column):
    columns = {"id": [*"uvwxyz"], "embedding": column, "Category": pa.array(NAMED).dictionary_encode()}
    check(found := load(write_parquet(tmp_path / "t.parquet", columns, row_group_size=4)), VECTORS, NAMED)
    assert found.names.tolist() == [*"uvwxyz"]
    assert found.images.flags.writeable


def test_pixels_as_columns_or_as_nested_lists(tmp_path):
    wide = {f"pixel{at}": column.astype(np.int64) for at, column in enumerate(IMAGES.reshape(6, -1).T)}
    path = write_parquet(tmp_path / "a.parquet", {**wide, "label": LABELS, "__index_level_0__": LABELS})
    check(load(path, shape=(5, 7, 3)), IMAGES, LABELS)
    check(load(write_parquet(tmp_path / "b.parquet", {"pixels": IMAGES.tolist(), "label": LABELS})), IMAGES, LABELS)


def test_options_settle_what_is_ambiguous(tmp_path):
    columns = {"clip": list(VECTORS), "dino": list(-VECTORS), "kind": NAMED, "sku": [*"uvwxyz"]}
    path = write_parquet(tmp_path / "t.parquet", columns)
    with pytest.raises(DatasetError, match=r"'clip', 'dino'.*--vector-column"):
        load(path)
    with pytest.raises(DatasetError, match=r"'kind', 'sku'.*--label-column"):
        load(path, vector_column="dino")
    check(found := load(path, vector_column="dino", label_column="kind", name_column="sku"), -VECTORS, NAMED)
    assert found.names.tolist() == [*"uvwxyz"]


def test_pictures_outrank_their_embeddings_unless_asked(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"image": FILES, "embedding": list(VECTORS), "label": LABELS})
    check(load(path), IMAGES, LABELS)
    check(load(path, vector_column="embedding"), VECTORS, LABELS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"v": [[1.0], [2.0]], "label": [0, None]}, "row 1 of .*'label' is empty"),
        ({"v": [[1.0], None], "label": [0, 1]}, "row 1 lacks a value for 'v'"),
        ({"v": [[1.0, 2.0], [None, 2.0]], "label": [0, 1]}, "row 1 lacks a value for 'v'"),
        ({"v": [[1.0], [1.0, 2.0]], "label": [0, 1]}, "row 1 of 'v' has 2 values"),
        ({"image": FILES[:2], "label": [-1, -1]}, "withhold"),
        ({"image": FILES[:2], "label": [[0], [1, 2]]}, "one integer or string a row"),
        ({"image": image_column([FILES[0], None]), "label": [0, 1]}, "row 1: empty.*--skip-bad"),
        ({"image": image_column([]), "label": pa.array([], pa.int64())}, "0 rows"),
        ({"image": FILES[:2]}, "--label-column"),
    ],
)
def test_faults_are_named(tmp_path, columns, message):
    with pytest.raises(InvalidInputError, match=message):
        len(load(write_parquet(tmp_path / "t.parquet", columns, CLASSES)).images)


def test_a_file_that_is_not_parquet_is_named(tmp_path):
    with pytest.raises(DatasetError, match=r"Can't read .*t\.parquet"):
        load(write(tmp_path / "t.parquet", "version 1\noid sha256:4d7a\nsize 12345\n"))


def test_true_and_false_are_the_attributes_that_a_filter_makes_of_them(tmp_path):
    columns = {"embedding": VECTORS.tolist(), "label": LABELS, "sold": [True, False, None] * 2}
    write_parquet(tmp_path / "a.parquet", columns)
    assert load(tmp_path / "a.parquet", attribute_columns="sold").attributes["sold"].tolist() == [1, 0, None] * 2
