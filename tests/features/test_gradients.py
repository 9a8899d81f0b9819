import json

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from nearvote.contract import InvalidInputError
from nearvote.datasets import load, load_sample
from nearvote.features import create_extractor, restore_extractor
from nearvote.index import Index
from tests import oracle

gradients = create_extractor("gradients")
deskewed = create_extractor("gradients", deskew=True)


def windows(side):
    cells = min(max(round(side / 4), 1), 8)
    offsets = np.subtract.outer(np.arange(cells) + 0.5, (np.arange(side) + 0.5) * cells / side) / 0.4
    weights = np.exp(-(offsets**2) / 2) * (np.abs(offsets) < 3)
    return weights / weights.sum(axis=1, keepdims=True)


def described(image):
    """The descriptor as docs/features.md defines it, in float64 and with a true arctangent."""
    height, width, channels = image.shape
    block = -(-max(height, width) // 64)
    tall, wide = min(block, height), min(block, width)
    height, width = height // tall, width // wide
    image = image[: height * tall, : width * wide].reshape(height, tall, width, wide, channels).mean(axis=(1, 3))
    framed = np.pad(image, [(1, 1), (1, 1), (0, 0)], mode="edge")
    slopes = framed[1:-1, 2:] - framed[1:-1, :-2] + 1j * (framed[2:, 1:-1] - framed[:-2, 1:-1])
    slope = np.take_along_axis(slopes, (slopes.real**2 + slopes.imag**2).argmax(axis=2)[..., None], axis=2)
    away = (np.angle(slope) * 12 / (2 * np.pi) - np.arange(12) + 6) % 12 - 6

    def pool(planes):
        return np.einsum("ay,bx,yxp->pba", windows(height), windows(width), planes, optimize=True)

    votes = pool(np.abs(slope) ** 2 / (np.abs(slope) + 16) * np.maximum(1 - np.abs(away), 0))
    energy, roots = votes.sum(axis=0), np.sqrt(votes)
    shapes = (roots - 0.6 * roots.mean(axis=0)) / (energy + 0.1 * energy.mean() + 1e-6) ** 0.25
    parts = [64 + 24 * shapes / (np.sqrt(np.mean(shapes**2)) + 1e-6)]
    if channels == 3:
        hues = image @ np.array([[0.35, -0.35, 0.2, -0.2], [-0.35, 0.35, 0.2, -0.2], [0, 0, -0.4, 0.4]])
        parts.append(11 * np.sqrt(pool(np.maximum(hues, 0))))
    return np.clip(np.concatenate(parts).ravel(), 0, 255)


def distance(extractor, first, second):
    return np.linalg.norm(extractor(first, 1).astype(float) - extractor(second, 1), axis=1)


@pytest.mark.parametrize(
    "shape", [(28, 28, 1), (32, 32, 3), (1, 1, 1), (2, 9, 3), (37, 21, 4), (128, 100, 3), (224, 224, 3), (3, 500, 1)]
)
def test_matches_the_definition(shape):
    images = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    expected = [described(image) for image in images]
    np.testing.assert_allclose(gradients(images, 1), expected, atol=1.5)


def test_matches_the_definition_on_real_images():
    images = load_sample().images[:20]
    differences = np.abs(gradients(images, 1) - np.array([described(image[..., None]) for image in images]))
    assert differences.mean() < 0.3  # rounding to bytes alone gives 0.25
    assert differences.max() < 2


@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([1, 3]), st.booleans(), st.integers(0, 2**16))
def test_a_vector_depends_on_its_image_alone(height, width, channels, deskew, seed):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (40, height, width, channels), np.uint8)
    images[rng.random(images.shape) < rng.choice([0, 0.99, 1])] = 0
    extractor = deskewed if deskew else gradients
    together = extractor(images, 2)
    assert together.dtype == np.uint8
    np.testing.assert_array_equal(extractor(images[::-1], 1)[::-1], together)
    np.testing.assert_array_equal(extractor(images[-1:], 1), together[-1:])


def test_floats_give_the_vectors_of_the_bytes_that_they_stand_for():
    images = load_sample().images[:50]
    np.testing.assert_array_equal(gradients(images / np.float32(255) * 255, 1), gradients(images, 1))


@pytest.mark.parametrize("value", [-3.0, 300.0, np.nan, np.inf])
def test_a_value_that_is_no_pixel_is_named_by_row(value):
    images = np.zeros((900, 28, 28))
    images[800, 3, 3] = value
    with pytest.raises(InvalidInputError, match="row 800"):
        gradients(images, 2)


@pytest.mark.parametrize("extractor", [gradients, deskewed])
def test_all_blank_images_are_alike(extractor):
    blanks = np.stack([np.full((28, 28), value, np.uint8) for value in (0, 77, 255)])
    assert (extractor(blanks, 1) == 64).all()


def test_no_images_give_no_vectors():
    assert gradients(np.zeros((0, 28, 28), np.uint8), 2).shape == (0, 588)


@pytest.mark.parametrize("paper", [0, 255])
def test_deskewing_undoes_a_slant_and_a_shift(paper):
    letter = np.zeros((28, 28))
    letter[6:22, 12:16] = letter[6:9, 8:20] = 255
    letter = ndimage.gaussian_filter(letter, 0.8)
    slanted = ndimage.affine_transform(letter, [[1, 0], [0.4, 1]], offset=(2, -7), order=1)
    upright, slanted = (np.abs(paper - image)[None] for image in (letter, slanted))
    assert distance(deskewed, upright, slanted) < distance(gradients, upright, slanted) / 4


def test_large_colour_images_find_their_own_shifted_and_dimmed_copies(data_dir):
    small = load(data_dir / "cifar-10-batches-py", limit=100).images
    large = np.stack([Image.fromarray(image).resize((232, 232), Image.Resampling.BICUBIC) for image in small])
    references, copies = gradients(large[:, :224, :224], 2), gradients(large[:, 8:, 8:] * 0.7, 2)
    assert references.shape == (100, 1024)
    assert oracle.nearest(references, copies, 1, "l2")[0].ravel().tolist() == list(range(100))


@pytest.mark.parametrize("extractor", [gradients, deskewed, create_extractor("pixels")])
def test_settings_restore_the_extractor(extractor):
    images = load_sample().images[:5]
    restored = restore_extractor(json.loads(json.dumps(extractor.settings())))
    np.testing.assert_array_equal(restored(images, 1), extractor(images, 1))


def test_plain_vectors_are_refused():
    with pytest.raises(InvalidInputError, match="--shape"):
        gradients(np.zeros((3, 784), np.uint8), 1)


def test_deskew_needs_gradients():
    with pytest.raises(InvalidInputError, match="deskew goes with"):
        create_extractor("pixels", deskew=True)


@pytest.mark.parametrize(
    ("folder", "deskew", "least"),
    [("MNIST", True, 0.993), ("FashionMNIST", False, 0.905), ("cifar-10-batches-py", False, 0.60)],
)
def test_accuracy_on_the_full_sets(data_dir, folder, deskew, least):
    train, test = load(data_dir / folder), load(data_dir / folder, "test")
    index = Index.build(train.images, train.labels, features="gradients", deskew=deskew)
    assert np.mean(index.classify(test.images, k=5).labels == test.labels) >= least


def test_an_index_of_release_0_1_0_keeps_its_colour_vectors():
    images = (np.arange(6144) ** 2 % 251).astype(np.uint8).reshape(2, 32, 32, 3)
    vectors = restore_extractor({"name": "gradients", "deskew": False})(images, 1)
    assert xxhash.xxh3_64_hexdigest(vectors.tobytes()) == "c7e8eab0b9ae9e16"  # as that release computed it


def test_opposite_colours_within_a_cell_do_not_cancel():
    stripes = np.full((2, 32, 32, 3), 100, np.uint8)
    stripes[0, ::2, :, :2], stripes[0, 1::2, :, :2] = (150, 50), (50, 150)
    red_and_green = gradients(stripes, 1)[:, 768:896]
    assert red_and_green[0].min() > 0 == red_and_green[1].max()
