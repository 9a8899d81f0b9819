"""Encoding each picture once."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from nearvote.cli.app import run
from nearvote.features import caching_embeddings, create_extractor
from nearvote.features.encoders import cache
from nearvote.features.encoders.dinov2 import Dinov2
from tests.features.models import IMAGES, dinov2, saved


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("NEARVOTE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("NEARVOTE_CACHE_EMBEDDINGS")
    return tmp_path / "cache/embeddings.sqlite"


@pytest.fixture
def model(tmp_path):
    saved(tmp_path / "model", dinov2())
    return tmp_path / "model"


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that reach the network, but for the test card, which is grey."""
    seen, embed = [], Dinov2.embed

    def noting(self, images, threads):
        seen.extend(image.tobytes() for image in images if image.shape[2] == 3)
        return embed(self, images, threads)

    monkeypatch.setattr(Dinov2, "embed", noting)
    return seen


def test_only_new_pictures_are_encoded_and_the_bits_are_the_same(model, encoded, file):
    encoder = create_extractor(model)
    expected = encoder(IMAGES, 1)
    assert not file.exists()
    encoded.clear()
    with caching_embeddings():
        np.testing.assert_array_equal(encoder(IMAGES[[3, 1, 3]], 2), expected[[3, 1, 3]])
        np.testing.assert_array_equal(encoder(IMAGES, 2), expected)
    assert len(encoded) == len(IMAGES)
    assert file.stat().st_mode & 0o077 == 0


def test_other_methods_weights_and_shapes_are_kept_apart(model, tmp_path):
    saved(tmp_path / "other", dinov2(num_hidden_layers=2))
    encoders = [create_extractor(model), create_extractor(model, effort="fast"), create_extractor(tmp_path / "other")]
    calls = [(encoder, images) for encoder in encoders for images in (IMAGES, IMAGES.reshape(9, 8, 32, 3))]
    expected = [encoder(images, 1) for encoder, images in calls]
    with caching_embeddings():
        np.testing.assert_array_equal([encoder(images, 1) for encoder, images in calls], expected)


def test_it_can_be_turned_off(model, file, monkeypatch):
    monkeypatch.setenv("NEARVOTE_CACHE_EMBEDDINGS", "0")
    with caching_embeddings():
        create_extractor(model)(IMAGES, 1)
    assert not file.exists()


@pytest.mark.parametrize("damage", ["noise", "cut", "one bit", "a folder"])
def test_a_damaged_cache_costs_only_time(model, encoded, file, damage):
    encoder = create_extractor(model)
    with caching_embeddings():
        expected, stored = encoder(IMAGES, 1), bytearray(file.read_bytes())
        stored[stored.index(expected[4, :8].tobytes()) + 3] ^= 1
        file.write_bytes({"noise": b"?" * 9000, "cut": stored[:5000]}.get(damage, stored))
        if damage == "a folder":
            file.unlink()
            file.mkdir()
        np.testing.assert_array_equal(encoder(IMAGES, 1), expected)
        encoded.clear()
        encoder(IMAGES, 1)
    assert len(encoded) == (len(IMAGES) if damage == "a folder" else 0)


def test_it_stays_within_its_size_and_keeps_what_is_in_use(file, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 200_000)
    asked = []

    def encode(images):
        asked.extend(images.ravel().tolist())
        return np.tile(images, 1000).astype(np.float32)

    with caching_embeddings():
        for number in range(1, 150):
            cache.through("test", np.array([[0], [number]]), encode, lambda _: None)
    assert asked == list(range(150))
    assert 100_000 < file.stat().st_size < 220_000


def test_processes_share_it(model, encoded):
    script = """if True:
        import sys, numpy as np
        from nearvote.features import caching_embeddings, create_extractor
        encoder = create_extractor(sys.argv[1])
        with caching_embeddings():
            for value in range(int(sys.argv[2]), 120, 2):
                encoder(np.full((1, 4, 4, 3), value, np.uint8), 1)
    """
    encoder = create_extractor(model)
    children = [subprocess.Popen([sys.executable, "-c", script, model, first]) for first in "01"]
    assert [child.wait() for child in children] == [0, 0]
    images = np.arange(120, dtype=np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)
    with caching_embeddings():
        found = encoder(images, 1)
    assert not encoded
    np.testing.assert_array_equal(found, encoder(images, 1))


def test_commands_encode_each_picture_once_but_for_timing(model, encoded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nearvote.evaluation.measuring._ENCODER_SAMPLE", 2)
    monkeypatch.setattr("nearvote.evaluation.timing._MOST_CALLS", 1)
    monkeypatch.setattr("nearvote.evaluation.timing._WARM_UP_CALLS", 1)
    for number, pixels in enumerate(np.random.default_rng(3).integers(0, 256, (60, 16, 16, 3), np.uint8)):
        folder = tmp_path / "data" / ("train" if number < 40 else "test") / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    for command in (
        f"tune data --features {model}",
        f"build data --out index --features {model}",
        "classify index data/test/a data/test/b",
        "audit index --test data",
        "add index data/test/a/40.png --label a",
        "add index data/test/a/40.png --label a",
    ):
        assert run(command.split()) == 0
    pictures = [picture for picture in encoded if any(picture)]  # a black one tells an index the vectors' width
    assert len(pictures) == len(set(pictures)) == 60
    encoded.clear()
    assert run(["evaluate", "index", "--data", "data"]) == 0
    assert sum(map(any, encoded)) == 2 + 1 + 1  # the throughput's sample, a warm-up and a timed call
