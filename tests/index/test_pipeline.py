"""Whatever form an image arrives in, it gets the same vector, in process and through a server."""

import pickle
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from nearvote.cli import main
from nearvote.client import Client
from nearvote.contract import ConflictError, InvalidInputError, LimitError
from nearvote.datasets import Dataset, load
from nearvote.evaluation import evaluate
from nearvote.images import collection
from nearvote.index import Index, build_stored
from nearvote.server import running
from tests.evaluation.support import brief_timing  # noqa: F401


def noise(*shape, seed=0, top=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def save(folder, images, suffix="png"):
    paths = [folder / "ab"[row % 2] / f"{row:03}.{suffix}" for row in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


@pytest.fixture(params=["index", "client"])
def reach(request):
    """Gives the index itself, or a client of a server that holds it."""
    with ExitStack() as stack:

        def reached(index):
            if request.param == "index":
                return index
            return stack.enter_context(Client(stack.enter_context(running({"a": index})).address))

        yield reached


def test_load_decodes_nothing_until_the_images_are_read(tmp_path):
    save(tmp_path, noise(4, 8, 8))[1].write_bytes(b"not a picture")
    data = load(tmp_path)
    assert data.labels.tolist() == ["a", "a", "b", "b"]
    for use in (lambda: data.images, lambda: Index.build(data)):
        with pytest.raises(InvalidInputError, match=r"b/001\.png") as caught:
            use()
        assert caught.value.rows == (2,)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_data_set_its_images_and_its_files_build_one_index(tmp_path, shards):
    save(tmp_path / "photos", noise(12, 300, 280, 3))
    data, options = load(tmp_path / "photos"), {"features": "pixels", "size": 96, "shards": shards}
    build_stored(tmp_path / "index", data, **options)
    assert data.images.shape[1:] == (64, 64, 3)
    files = [tmp_path / "photos" / name for name in data.names]
    expected = Index.build(files, data.labels, **options).vectors_of(np.arange(12))
    for index in (Index.open(tmp_path / "index"), Index.build(data.images, data.labels, **options)):
        np.testing.assert_array_equal(index.vectors_of(np.arange(12)), expected)


def test_thumbnails_as_queries_go_back_to_their_pictures(tmp_path, reach):
    save(tmp_path, noise(6, 300, 280, 3))
    data = load(tmp_path)
    classifier = reach(Index.build(data, size=96))
    for queries, ids in ((data, range(6)), (data.images[[4, 1, 1]], [4, 1, 1]), (data.images[-1], [5])):
        found = classifier.search(queries, 1)
        assert (found.ids[:, 0].tolist(), found.distances.max()) == (list(ids), 0)


def test_images_that_were_written_to_are_taken_as_they_are_now(tmp_path):
    save(tmp_path, noise(6, 300, 280, 3))
    data = load(tmp_path)
    data.images[2] = data.images[2, ::-1]
    for index in (Index.build(data.images, data.labels), Index.build(data, features="pixels")):
        np.testing.assert_array_equal(index.images_of(index.ids), data.images)
    for made in (data.images / 255, data.images.sum(axis=0), pickle.loads(pickle.dumps(data.images))):
        assert type(made) is np.ndarray


def test_a_folder_streams_through_one_block(tmp_path, monkeypatch):
    save(tmp_path, np.broadcast_to(noise(200, 200, 3), (120, 200, 200, 3)), "bmp")
    monkeypatch.setattr(collection, "BLOCK_VALUES", 1 << 19)
    Index.build(load(tmp_path, limit=4), features="gradients", k=1)  # loads the kernels
    tracemalloc.start()
    Index.build(load(tmp_path), features="gradients")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120 * 200 * 200 * 3 / 3


def test_one_image_whose_rows_look_like_flattened_queries_is_one_query(reach):
    images = noise(10, 64, 64)
    assert reach(Index.build(images, np.arange(10), size=8)).classify(images[3], k=1).labels.tolist() == [3]


@pytest.mark.parametrize("reduce", [lambda images: images > 127, lambda images: images.astype(np.int64) // 128])
def test_masks_refuse_ordinary_pixels(reduce):
    images = noise(10, 8, 8)
    index = Index.build(reduce(images), np.arange(10))
    assert index.classify(reduce(images), k=1).labels.tolist() == list(range(10))
    with pytest.raises(InvalidInputError, match="references' scale"):
        index.classify(images)


def test_a_table_is_matched_by_its_columns_names(reach):
    values = np.random.default_rng(0).normal(size=(20, 3))
    classifier = reach(Index.build(pa.table(dict(zip("abc", values.T, strict=True))), np.arange(20)))
    shuffled = pa.table({"C": values[:, 2], "note": np.zeros(20), "a": values[:, 0], "b": values[:, 1]})
    for queries in (shuffled, Dataset(values[:, ::-1], np.arange(20), None, ("c", "b", "a"))):
        assert classifier.classify(queries, k=1).labels.tolist() == list(range(20))
    with pytest.raises(InvalidInputError, match="no column 'b'"):
        classifier.classify(shuffled.drop_columns("b"))


def test_camera_frames_are_resized_as_pillow_images_are(tmp_path, reach):
    save(tmp_path, noise(8, 32, 32, 3))
    classifier, frames = reach(Index.build(load(tmp_path))), noise(2, 48, 64, 3, seed=1)
    expected = classifier.search(list(map(Image.fromarray, frames))).distances
    for queries in (frames, list(frames), frames.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(classifier.search(queries).distances, expected)
    for queries in (frames[0], [frames[0], frames[1, :40]]):
        np.testing.assert_array_equal(classifier.search(queries).distances[0], expected[0])
    with pytest.raises(InvalidInputError, match="one colour image or three grey"):
        classifier.search(frames[0].transpose(2, 0, 1))


def test_errors_carry_their_rows(reach):
    classifier, queries = reach(Index.build(noise(9, 30, 30) / 255, np.arange(9))), noise(900, 30, 30) / 255
    queries[777, 0, 0] = np.nan
    with pytest.raises(InvalidInputError, match="row 777 holds NaN") as caught:
        classifier.classify(queries)
    assert caught.value.rows == (777,)


def test_a_search_refuses_the_options_of_a_vote(reach):
    with pytest.raises(InvalidInputError, match="no option 'ties'"):
        reach(Index.build(noise(9, 4), np.arange(9))).search(noise(4), ties="lowest")


def test_an_answer_too_large_for_memory_is_refused_before_the_search():
    index = Index.build(noise(200_000, 2), np.zeros(200_000, int))
    with pytest.raises(LimitError, match="memory"):
        index.search(np.zeros((4_000_000, 2), np.uint8), k=200_000)


def test_one_long_label_is_paid_for_once(tmp_path, reach):
    labels = ["x" * 1000, *["a", "b"] * 10_000]
    vectors = noise(len(labels), 8)
    Index.build(vectors[:3000], labels[:3000])  # loads the kernels
    tracemalloc.start()
    Index.build(vectors, labels).save(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(labels) * 4000 / 2
    votes = reach(Index.open(tmp_path)).classify(vectors[:3], k=1)
    assert (votes.labels.tolist(), votes.neighbors.labels.itemsize) == (labels[:3], 8)


@pytest.mark.parametrize("colour", [255, (200, 0, 0)])
def test_pictures_of_one_flat_value_build_no_index(tmp_path, colour):
    save(tmp_path / "data", np.full((4, 8, 8, 3), colour, np.uint8))
    data = load(tmp_path / "data")
    for build in (
        lambda: Index.build(data),
        lambda: Index.build(data.images, data.labels),
        lambda: build_stored(tmp_path / "index", data, shards=2),
    ):
        with pytest.raises(InvalidInputError, match="one flat value"):
            build()


@pytest.mark.usefixtures("brief_timing")
@pytest.mark.parametrize("copies", [2, 9])
def test_no_copy_of_a_query_votes_in_an_evaluation(tmp_path, copies):
    images, labels = noise(200, 6, 6).repeat(copies, axis=0), noise(200, top=4, seed=1).repeat(copies)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    result = evaluate({"a": Index.build(images, labels, k=1)}, tmp_path / "data.npz")
    assert 0.1 < result.settings[0].accuracy < 0.4


def test_a_picture_that_is_held_with_another_label_points_to_relabel(tmp_path):
    files = save(tmp_path / "data", noise(6, 8, 8))
    index = Index.build(load(tmp_path / "data"))
    copy = tmp_path / "elsewhere.png"
    copy.write_bytes(files[0].read_bytes())
    for names in (None, ["a/000.png"], ["new"]):
        with pytest.raises(ConflictError, match="relabel"):
            index.add(copy, ["b"], names=names)
    assert len(index) == 6


def test_pictures_of_one_name_from_different_folders_are_all_added_once(tmp_path):
    save(tmp_path / "data", noise(6, 8, 8))
    Index.build(load(tmp_path / "data")).save(tmp_path / "index")
    for seed in (1, 2, 3, 2):
        (tmp_path / str(seed)).mkdir(exist_ok=True)
        Image.fromarray(noise(8, 8, seed=seed)).save(frame := tmp_path / str(seed) / "frame.png")
        assert main(["add", str(tmp_path / "index"), str(frame), "--label", "c"]) == 0
    index = Index.open(tmp_path / "index")
    assert index.names_of(index.ids[6:]).tolist() == ["frame.png", "frame (2).png", "frame (3).png"]


@pytest.mark.parametrize("features", ["pixels", "gradients"])
@pytest.mark.parametrize("floor", [0, 30_000])
def test_deep_pictures_keep_their_detail(tmp_path, reach, features, floor):
    images = noise(8, 16, 16, top=40, dtype=np.uint16) + floor
    files = save(tmp_path / "data", images)
    Index.build(files, np.arange(8), features=features, k=1).save(tmp_path / "index")
    classifier = reach(Index.open(tmp_path / "index"))
    for queries in (files, images):
        found = classifier.search(queries, 2)
        assert found.ids[:, 0].tolist() == list(range(8))
        assert found.distances[:, 0].max() == 0 < found.distances[:, 1].min()
