import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nearvote.contract import ConflictError, InvalidInputError
from nearvote.features import pipeline
from nearvote.images import collection
from nearvote.index import MANIFEST, Index, build_stored
from tests import oracle

IMAGES = np.random.default_rng(0).integers(256, size=(101, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(101) % 3


class Chunked:
    """Like an HDF5 or Zarr array: it gives slices, and never all of itself."""

    def __init__(self, array):
        self.shape, self._array, self.most_read = array.shape, array, 0

    def __getitem__(self, rows):
        self.most_read = max(self.most_read, len(self._array[rows]))
        return self._array[rows].copy()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pipeline, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(collection, "BLOCK_VALUES", 1000)


def assert_same_answers(index, other, queries, k=7):
    ours, theirs = index.classify(queries, k, recall=1), other.classify(queries, k, recall=1)
    np.testing.assert_array_equal(ours.neighbors.ids, theirs.neighbors.ids)
    np.testing.assert_array_equal(ours.neighbors.distances, theirs.neighbors.distances)
    np.testing.assert_array_equal(ours.probabilities, theirs.probabilities)


@settings(max_examples=30)
@given(
    kind=st.sampled_from(["auto", "flat", "ivf", "sieve"]),
    metric=st.sampled_from(["l2", "l1"]),
    shards=st.integers(2, 7),
    count=st.integers(7, 60),
    data=st.data(),
)
def test_shards_equal_brute_force_ties_included(kind, metric, shards, count, data):
    points = IMAGES.reshape(101, -1)[:, :3] % 3
    k = data.draw(st.integers(1, count))
    index = Index.build(points[:count], LABELS[:count], kind=kind, metric=metric, shards=shards)
    ids, distances = oracle.nearest(points[:count], points[90:], k, metric)
    found = index.search(points[90:], k, recall=1)
    np.testing.assert_array_equal(found.ids, ids)
    np.testing.assert_array_equal(found.distances, distances)
    np.testing.assert_array_equal(index.vectors_of(ids), points[ids])


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (IMAGES, {"metric": "l1", "reject": 0.1}),
        (IMAGES.transpose(0, 3, 1, 2) / 255, {"normalize": "standardize"}),
        (IMAGES.reshape(101, -1).astype(np.float16) / 7, {"metric": "cosine", "normalize": "minmax", "kind": "ivf"}),
        (IMAGES, {"features": "gradients", "size": 16, "grayscale": True}),
    ],
)
def test_a_streamed_build_answers_as_one_in_memory(tmp_path, images, options):
    source, whole = Chunked(images), Index.build(images, LABELS, **options)

    info = build_stored(tmp_path, source, LABELS, shards=3, **options)

    index = Index.open(tmp_path)
    assert source.most_read <= 11
    assert index.info() == info
    assert (info.shards, info.count, info.max_distance) == (3, 101, whole.info().max_distance)
    assert_same_answers(index, whole, images[::9], k=50)
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_mapped_source_is_read_as_the_caller_sees_it(tmp_path, mode):
    np.save(tmp_path / "images.npy", IMAGES)
    images = np.load(tmp_path / "images.npy", mmap_mode=mode)
    if mode == "c":
        images[90:] = 7
    expected = np.array(images)
    build_stored(tmp_path / "index", images, LABELS, shards=2)
    np.testing.assert_array_equal(Index.open(tmp_path / "index").images_of(range(101)), expected)


def test_pictures_stream_too(tmp_path):
    build_stored(tmp_path, [Image.fromarray(image) for image in IMAGES], LABELS, names=range(101), shards=2)
    assert Index.open(tmp_path).search(IMAGES[[3, 99]], 1).names.tolist() == [["3"], ["99"]]


@pytest.mark.parametrize("shape", [(101, 90), (101, 9, 10)])
def test_a_failed_build_names_the_row_and_keeps_the_old_index(tmp_path, shape):
    old = build_stored(tmp_path, IMAGES, LABELS, shards=2)
    files = set(tmp_path.iterdir())
    bad = IMAGES.reshape(shape).astype(float)
    bad[77, 0] = np.nan
    with pytest.raises(ConflictError, match="force"):
        build_stored(tmp_path, bad, LABELS, shards=2)
    with pytest.raises(InvalidInputError, match="row 77"):
        build_stored(tmp_path, bad, LABELS, shards=2, force=True)
    assert Index.open(tmp_path).info() == old
    assert set(tmp_path.iterdir()) == files


def test_a_sharded_index_takes_changes_and_its_shards_stay_as_they_are(tmp_path):
    Index.build(IMAGES, LABELS, shards=4).save(tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.npy")}
    with Index.edit(tmp_path) as index:
        index.set(k=9, recall=0.9, reject=0.2)
        index.remove(0)
        index.add(IMAGES[0], 0)
    assert Index.open(tmp_path).search(IMAGES[0], 1).ids.tolist() == [[101]]
    info = Index.open(tmp_path).info()
    assert info == index.info()
    assert (info.k, info.recall, info.shards) == (9, 0.9, 4)
    assert info.max_distance == Index.build(IMAGES, LABELS, reject=0.2).info().max_distance
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert (tmp_path / MANIFEST).exists()


@pytest.mark.parametrize("kind", ["ivf", "sieve"])
def test_recall_holds_over_shards(kind):
    rng = np.random.default_rng(1)
    points = (rng.normal(size=(6200, 6)) @ rng.normal(size=(6, 40))).astype(np.float32)
    index = Index.build(points[:6000], np.zeros(6000), kind=kind, shards=3)
    ids, _ = oracle.nearest(points[:6000], points[6000:], 10, "l2")
    found = index.search(points[6000:], 10, recall=0.9)
    assert (found.ids[:, :, None] == ids[:, None]).any(axis=2).mean() >= 0.89
