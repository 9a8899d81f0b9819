"""IDX, CIFAR, .npz and .npy."""

import gzip
import os
import pickle
import tarfile
import tracemalloc

import numpy as np
import pytest

from nearvote.contract import DatasetError, InvalidInputError
from nearvote.datasets import SAMPLE, load, load_sample, splits
from nearvote.images import Recipe, conform
from tests.datasets.writers import check, noise, write, write_cifar, write_idx

GREY, COLOUR, LABELS = noise(6, 5, 7), noise(6, 32, 32, 3), [2, 0, 1, 1, 0, 2]
CLASSES = ["cat", "pickup truck", "ant"]
NAMED = [CLASSES[label] for label in LABELS]


@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize("end", ["", ".gz"])
def test_idx_under_either_spelling_plain_or_gzipped(tmp_path, mark, end):
    write_idx(tmp_path, "train", GREY, LABELS, mark, end)
    write_idx(tmp_path, "t10k", GREY[4:], LABELS[4:], mark, end)
    assert splits(tmp_path) == ("train", "test")
    check(load(tmp_path), GREY, LABELS)
    check(load(tmp_path, limit=3), GREY[:3], LABELS[:3])
    check(load(tmp_path, "test"), GREY[4:], LABELS[4:])
    check(load(tmp_path / f"t10k-images{mark}idx3-ubyte{end}"), GREY[4:], LABELS[4:])


@pytest.mark.parametrize("end", ["", ".gz"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:6], "Can't read"),
        (lambda data: b"<html>", "not an IDX"),
        (lambda data: data[:7] + b"\5" + data[8:], "5 images, but there are 6 labels"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, end, change, message):
    write_idx(tmp_path, "train", GREY, LABELS)
    path = tmp_path / "train-images-idx3-ubyte"
    data = path.read_bytes()
    path.unlink()
    write(path.with_name(path.name + end), change(data))
    with pytest.raises(DatasetError, match=message) as caught:
        load(tmp_path)
    assert path.name in str(caught.value)


def test_a_wrong_gzip_checksum_and_missing_labels_are_errors(tmp_path):
    write_idx(tmp_path, "train", GREY, LABELS, end=".gz")
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(DatasetError, match="CRC"):
        load(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(DatasetError, match="train-labels-idx1-ubyte is missing"):
        load(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("saving", [{"binary": True}, {"protocol": 2}, {"protocol": 4}, {"protocol": 5}])
@pytest.mark.parametrize("parts", [("data_batch_1", "data_batch_2", "test_batch"), ("train", "test")])
def test_cifar_in_every_layout(tmp_path, parts, saving, packed):
    rows = [slice(0, 3), slice(3, 5)] if len(parts) == 3 else [slice(0, 5)]
    batches = {name: (COLOUR[at], np.array(LABELS[at])) for name, at in zip(parts, [*rows, slice(5, 6)], strict=True)}
    write_cifar(source := tmp_path / "cifar", batches, CLASSES, **saving)
    if packed:
        with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
            archive.add(source, "cifar")
        source = tmp_path / "set.tar.gz"
    check(load(source), COLOUR[:5], NAMED[:5])
    check(load(source, limit=4), COLOUR[:4], NAMED[:4])
    check(load(source, "test"), COLOUR[5:], NAMED[5:])


@pytest.mark.parametrize("victim", ["data_batch_1", "batches.meta"])
def test_a_pickle_that_names_anything_else_is_refused_and_never_run(tmp_path, victim):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar(tmp_path, {"data_batch_1": (COLOUR, LABELS)}, CLASSES)
    write(tmp_path / victim, pickle.dumps({"data": Payload()}))
    with pytest.raises(DatasetError, match=rf"{victim}: it names \w+\.mkdir"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("batch", [{"data": np.array([None]), "labels": [0]}, {"data": GREY, "labels": LABELS}, [1]])
def test_a_pickle_of_other_data_is_refused(tmp_path, batch):
    write(tmp_path / "data_batch_1", pickle.dumps(batch))
    with pytest.raises(DatasetError, match="data_batch_1"):
        load(tmp_path)


def test_missing_and_cut_cifar_batches_are_noticed(tmp_path, caplog):
    write_cifar(tmp_path, {"data_batch_1": (COLOUR, LABELS)}, CLASSES, binary=True)
    load(tmp_path)
    assert "only 1 of" in caplog.text
    write(tmp_path / "batches.meta.txt", "")
    with pytest.raises(DatasetError, match="names 0 classes, but row 0 has the label 2"):
        load(tmp_path)
    write(tmp_path / "data_batch_2.bin", bytes(4000))
    with pytest.raises(DatasetError, match=r"data_batch_2\.bin.*3,073-byte records"):
        load(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_under_both_sets_of_names(tmp_path, save):
    save(tmp_path / "a.npz", x_train=GREY, y_train=LABELS, x_test=GREY[:2], y_test=LABELS[:2])
    save(tmp_path / "b.npz", images=COLOUR, labels=NAMED, names=list("uvwxyz"))
    check(load(tmp_path / "a.npz"), GREY, LABELS)
    check(load(tmp_path / "a.npz", "test"), GREY[:2], LABELS[:2])
    check(found := load(tmp_path / "b.npz"), COLOUR, NAMED)
    assert found.names.tolist() == list("uvwxyz")
    assert found.images.flags.writeable
    with pytest.raises(DatasetError, match="no test split, only train"):
        load(tmp_path / "b.npz", "test")


@pytest.mark.parametrize(
    ("arrays", "images", "labels"),
    [
        ({"images": COLOUR.transpose(0, 3, 1, 2)}, COLOUR, LABELS),
        ({"images": np.asfortranarray(GREY)}, GREY, LABELS),
        ({"images": GREY.astype(">f4")}, GREY.astype(np.float32), LABELS),
        ({"labels": np.array(LABELS, np.uint8)[:, None]}, GREY, LABELS),
        ({"labels": np.array(LABELS, float)}, GREY, LABELS),
        ({"labels": np.eye(3)[LABELS]}, GREY, LABELS),
        ({"labels": np.array(NAMED, "S")}, GREY, NAMED),
        ({"labels": list("123123")}, GREY, list("123123")),
        ({"class_names": CLASSES}, GREY, NAMED),
    ],
)
def test_arrays_as_people_store_them(tmp_path, arrays, images, labels):
    np.savez(tmp_path / "set.npz", **{"images": GREY, "labels": LABELS, **arrays})
    check(load(tmp_path / "set.npz"), images, labels)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": GREY, "labels": LABELS[:5]}, r"\(6, 5, 7\), but labels has 5"),
        ({"images": GREY, "labels": [0, 1, 2, 0.5, 1, 2]}, "row 3 has 0.5"),
        ({"images": GREY, "labels": [0, np.nan, 2, 0, 1, 2]}, "row 1 has nan"),
        ({"images": GREY, "labels": np.ones((6, 2))}, "one label for each"),
        ({"images": GREY, "labels": np.array(NAMED, object)}, "pickled.*astype"),
        ({"images": GREY[:0], "labels": []}, "0 images"),
        ({"images": GREY.astype(complex), "labels": LABELS}, "real numbers"),
        ({"arr_0": GREY, "arr_1": LABELS}, "holds arr_0, arr_1. Expected"),
        ({"images": GREY, "embeddings": GREY, "labels": LABELS}, "one pair"),
    ],
)
def test_wrong_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DatasetError, match=message):
        load(tmp_path / "set.npz")


def test_a_damaged_npz_is_an_error(tmp_path):
    np.savez(path := tmp_path / "set.npz", images=COLOUR, labels=LABELS)
    data = path.read_bytes()
    for damaged in (data[:1000] + bytes(8) + data[1008:], data[:5000], b""):
        with pytest.raises(DatasetError, match=r"set\.npz"):
            load(write(path, damaged))


@pytest.mark.parametrize(
    ("images", "labels"),
    [("images", "labels"), ("X", "y"), ("x_train", "y_train"), ("kmnist-train-imgs", "kmnist-train-labels")],
)
def test_an_npy_pair_by_its_folder_or_either_file(tmp_path, images, labels):
    np.save(tmp_path / images, GREY)
    np.save(tmp_path / labels, LABELS)
    for source in (tmp_path, tmp_path / f"{images}.npy", tmp_path / f"{labels}.npy"):
        check(load(source), GREY, LABELS)
    (tmp_path / f"{labels}.npy").unlink()
    with pytest.raises(DatasetError, match="no partner"):
        load(tmp_path / f"{images}.npy")


def test_mmap_reads_no_pixels_into_memory(tmp_path):
    images = noise(1000, 3, 64, 64)
    np.save(tmp_path / "images", images)
    np.save(tmp_path / "labels", np.arange(1000) % 7)
    load(tmp_path, limit=1)
    tracemalloc.start()
    mapped = load(tmp_path, mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 20
    assert isinstance(mapped.images, np.memmap)
    assert not mapped.images.flags.writeable
    check(mapped, images.transpose(0, 2, 3, 1), np.arange(1000) % 7)
    check(load(tmp_path), mapped.images, mapped.labels)


def test_shape_size_grayscale_and_recipe_apply_to_arrays(tmp_path):
    np.savez(path := tmp_path / "flat.npz", images=COLOUR.transpose(0, 3, 1, 2).reshape(6, -1), labels=LABELS)
    planes = {"shape": (3, 32, 32)}
    check(load(path, **planes), COLOUR, LABELS)
    check(load(path, **planes, size=8), conform(COLOUR, Recipe(8, 8, 3)), LABELS)
    check(load(path, **planes, grayscale=True), conform(COLOUR, Recipe(32, 32, 1)), LABELS)
    check(load(path, **planes, recipe=Recipe(4, 6, 1)), conform(COLOUR, Recipe(4, 6, 1)), LABELS)
    for options, message in [
        ({"size": 8}, "--shape"),
        ({"shape": (28, 28)}, "784 values, but these have 3072"),
        ({"shape": (3072,)}, "shape must be"),
        ({"limit": 0}, "limit must be"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            load(path, **options)


def test_the_sample_ships_with_its_licence():
    assert load_sample().images.shape == (5000, 28, 28)
    assert load_sample("test").labels[:2].tolist() == ["Ankle boot", "Pullover"]
    assert all(word in SAMPLE.with_name("LICENSE").read_text() for word in ("Zalando", "MIT"))


@pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
def test_the_sample_is_the_start_of_fashion_mnist(data_dir, split, prefix):
    sample = load_sample(split)
    with gzip.open(data_dir / f"FashionMNIST/raw/{prefix}-images-idx3-ubyte.gz") as file:
        assert file.read(16 + sample.images.size)[16:] == sample.images.tobytes()
    full = load(data_dir / "FashionMNIST", split, limit=len(sample))
    np.testing.assert_array_equal(full.images, sample.images)
    assert len(set(zip(full.labels, sample.labels, strict=True))) == 10


def test_the_real_cifar_layouts_agree(data_dir):
    python, binary = (load(data_dir / f"cifar-10-batches-{kind}", limit=10_500) for kind in ("py", "bin"))
    check(python, binary.images, binary.labels)
    assert python.labels[:3].tolist() == ["frog", "truck", "truck"]
    assert python.images[0, 0, 0].tolist() == [59, 62, 63]


@pytest.mark.parametrize("slot", [b"r\0\0\0\x10", b"p268435456\n"])
def test_a_pickle_cannot_claim_gigabytes_for_its_memo(tmp_path, slot):
    with pytest.raises(DatasetError, match="no pickle of plain data"):
        load(write(tmp_path / "data_batch_1", b"\x80\x02}" + slot + b"."))
