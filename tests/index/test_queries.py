import io

import numpy as np
import pytest
from PIL import Image

from nearvote.contract import InvalidInputError
from nearvote.datasets import load
from nearvote.index import Index

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(20, 12, 10), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(20, 12, 10, 3), dtype=np.uint8)
LABELS = np.arange(20)

SCALES = {
    "bytes": lambda images, train: images,
    "whole": lambda images, train: images.astype(np.float32),
    "unit": lambda images, train: images.astype(np.float32) / 255,
    "centred": lambda images, train: images - train.mean(axis=0),
    "standardised": lambda images, train: (images - train.mean()) / train.std(),
}


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return file.getvalue()


def assert_finds(index, queries, ids):
    found = index.search(queries, 1)
    assert found.ids[:, 0].tolist() == list(ids)
    assert not found.distances.any()


@pytest.mark.parametrize("shape", [(12, 10), (12, 10, 1), (1, 12, 10), (120,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, ">f8"])
def test_grey_queries_in_every_form(shape, dtype):
    index = Index.build(GREY, LABELS)
    queries = GREY.astype(dtype).reshape(20, *shape)
    assert_finds(index, queries[7], [7])
    assert_finds(index, queries[::-2], LABELS[::-2])
    assert_finds(index, queries[:2].tolist(), [0, 1])


@pytest.mark.parametrize("references", [COLOUR, COLOUR.transpose(0, 3, 1, 2)])
@pytest.mark.parametrize("queries", [COLOUR, COLOUR.transpose(0, 3, 1, 2), np.asfortranarray(COLOUR)])
def test_channels_may_be_first_or_last(references, queries):
    index = Index.build(references, LABELS)
    assert index.info().shape == (12, 10, 3)
    assert_finds(index, queries, LABELS)
    assert_finds(index, queries[3], [3])


@pytest.mark.parametrize("empty", [[], GREY[:0], np.empty((0, 120))])
def test_an_empty_batch_gets_an_empty_answer(empty):
    votes = Index.build(GREY, LABELS).classify(empty)
    assert (votes.labels.shape, votes.probabilities.shape, votes.neighbors.ids.shape) == ((0,), (0, 20), (0, 5))


@pytest.mark.parametrize(
    ("references", "queries", "message"),
    [
        (GREY, GREY.transpose(0, 2, 1), r"\(12, 10\).*got \(20, 10, 12\)"),
        (GREY, COLOUR, r"got \(20, 12, 10, 3\)"),
        (GREY, 3, r"got \(\)"),
        (COLOUR, GREY, r"\(12, 10, 3\)"),
        (COLOUR, COLOUR.reshape(20, -1), "either of two orders"),
        (GREY.reshape(20, -1), GREY, r"vectors.*\(120,\)"),
        (GREY.reshape(20, -1), png(GREY[0]), "not pictures"),
        (GREY, [GREY[0], GREY[0, 1:]], "don't form one array"),
        (GREY, [GREY[0], png(GREY[0])], "mixes"),
        (GREY, GREY * 1j, "real numbers"),
        (GREY, None, "real numbers"),
        ([png(image[:3, :3]) for image in COLOUR], COLOUR[:, :3, :3], "ambiguous"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_shape_is_named(references, queries, message):
    with pytest.raises(InvalidInputError, match=message):
        Index.build(references, LABELS).search(queries)


@pytest.mark.parametrize("shape", [(20, 12, 10), (20, 120)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_is_no_number_is_named_by_row(shape, value):
    good = GREY.reshape(shape).astype(float)
    bad = good.copy()
    bad[13].flat[5] = value
    index = Index.build(good, LABELS)
    for call in (lambda: Index.build(bad, LABELS), lambda: index.prepare(bad), lambda: index.add(bad, LABELS)):
        with pytest.raises(InvalidInputError, match="row 13"):
            call()


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("scaled", [lambda x: x, lambda x: x / 255, lambda x: x.astype(np.float32) / 255])
def test_pictures_are_put_on_the_scale_of_the_references(images, scaled, tmp_path):
    (tmp_path / "2.png").write_bytes(png(images[2]))
    index = Index.build(scaled(images), LABELS)
    assert_finds(index, [png(images[0]), Image.fromarray(images[1]), tmp_path / "2.png"], [0, 1, 2])
    assert_finds(index, str(tmp_path / "2.png"), [2])


def test_pictures_are_refused_by_centred_references():
    with pytest.raises(InvalidInputError, match="can't be put on the scale"):
        Index.build(GREY - 127.5, LABELS).search(png(GREY[0]))


@pytest.mark.parametrize("references", [COLOUR, [png(image) for image in COLOUR]], ids=["arrays", "files"])
def test_queries_are_resized_as_the_references_were(references, tmp_path):
    Index.build(references, LABELS, size=(6, 8), grayscale=True).save(tmp_path)
    index = Index.open(tmp_path)
    assert index.info().shape == (6, 8)
    assert_finds(index, [png(image) for image in COLOUR], LABELS)
    assert_finds(index, index.images_of(LABELS), LABELS)
    if references is COLOUR:
        assert_finds(index, COLOUR, LABELS)


def test_an_unreadable_reference_stops_the_build():
    with pytest.raises(InvalidInputError, match="row 1"):
        Index.build([png(GREY[0]), b"not an image"], [0, 1])


def test_features_see_the_same_pixels_on_either_scale():
    expected = Index.build(GREY, LABELS, features="gradients").vectors_of(LABELS)
    unit = Index.build(GREY / 255, LABELS, features="gradients")
    np.testing.assert_array_equal(unit.vectors_of(LABELS), expected)
    assert_finds(unit, png(GREY[4]), [4])
    assert unit.images_of([0]) is None
    with pytest.raises(InvalidInputError, match="0-255 or 0-1"):
        Index.build(GREY - 127.5, LABELS, features="gradients")


def check_scales(train, test, stored):
    """Each image passes on the references' scale. Returns the share that is refused on each other one."""
    index = Index.build(SCALES[stored](train, train), np.zeros(len(train)), kind="flat", threads=1)
    refused = {}
    for sent, scale in SCALES.items():
        images = scale(test, train)
        if sent == stored or {sent, stored} == {"bytes", "whole"}:
            index.prepare(images)
        else:
            refused[sent] = np.mean([is_refused(index, image) for image in images])
    return refused


def is_refused(index, image):
    try:
        index.prepare(image)
    except InvalidInputError as error:
        return "scale" in str(error)
    return False


@pytest.mark.parametrize("stored", SCALES)
def test_an_image_on_another_scale_is_refused(stored):
    sparse = GREY * (RNG.random(GREY.shape) < 0.4)
    assert set(check_scales(sparse[:15], sparse[15:], stored).values()) == {1}


@pytest.mark.parametrize("name", ["MNIST", "cifar-10-batches-py"])
def test_real_images_pass_on_their_own_scale_and_not_on_another(data_dir, name):
    train, test = load(data_dir / name, limit=300).images, load(data_dir / name, "test", limit=200).images
    for stored in ("bytes", "unit", "centred"):
        assert min(check_scales(train, test, stored).values()) >= 0.95, stored


def test_scale_is_judged_image_by_image():
    queries = GREY.astype(float)
    queries[17] /= 255
    with pytest.raises(InvalidInputError, match=r"row 17 has values from .* the references have values from 0 to 255"):
        Index.build(GREY, LABELS).search(queries)


@pytest.mark.parametrize("stored", SCALES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_black_and_very_dark_images_always_pass(stored, dtype):
    index = Index.build(SCALES[stored](GREY, GREY), LABELS)
    assert len(index.classify(np.array([GREY[0] * 0, GREY[0] % 2, GREY[0] % 6], dtype)).labels) == 3


@pytest.mark.parametrize(
    ("references", "queries"),
    [
        (GREY // 64, GREY),
        (GREY // 64 / 255, GREY / 255),
        (GREY * 0.0, GREY * 1.0),
        (GREY * 0.5 ** LABELS[:, None, None], GREY[::-1] * 0.5 ** LABELS[:, None, None]),
        (GREY, GREY * 1.1 - 10),
        (GREY / 255, GREY % 2 / 255),
        (GREY.reshape(20, -1), GREY.reshape(20, -1) / 255),
        (GREY.reshape(20, -1) / 255, GREY.reshape(20, -1) - 1e6),
    ],
)
def test_brighter_darker_and_resampled_images_and_any_vectors_pass(references, queries):
    assert len(Index.build(references, LABELS).classify(queries).labels) == 20
