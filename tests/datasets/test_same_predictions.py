"""The format that images come in changes no answer."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from nearvote.client import Client
from nearvote.datasets import load, load_sample
from nearvote.index import Index
from nearvote.server import running
from tests.datasets.writers import (
    as_text,
    encoded,
    image_column,
    noise,
    pixel_rows,
    write,
    write_parquet,
    write_pictures,
)


def in_every_format(folder, images, labels):
    files = [encoded(image) for image in images]
    names = [f"{label}/{at:04}.png" for at, label in enumerate(labels)]
    for name, data in zip(names, files, strict=True):
        write(folder / "pictures" / name, data)
    np.savez(folder / "arrays.npz", images=images, labels=labels)
    return [
        folder / "arrays.npz",
        folder / "pictures",
        write(folder / "pixels.csv", as_text(pixel_rows(images, labels))),
        write(folder / "paths.csv", as_text(zip(names, map(str, labels), strict=True))),
        write_parquet(folder / "set.parquet", {"image": image_column(files), "label": labels}),
    ]


@pytest.mark.parametrize("options", [{}, {"size": 14, "grayscale": True}])
@pytest.mark.parametrize("colour", [False, True])
def test_arrays_folders_csv_and_parquet_give_the_same_predictions(tmp_path, colour, options):
    sample = load_sample("test")
    pixels = np.stack([sample.images, sample.images[:, ::-1], sample.images // 2], 3) if colour else sample.images
    classes = np.unique(sample.labels, return_inverse=True)[1]
    order = np.argsort(classes[:120], kind="stable")  # a folder can hold them in no other order
    images, labels, queries = pixels[order], classes[order], pixels[400:]
    expected = Index.build(images, labels, **options).classify(queries)
    assert np.mean(expected.labels == classes[400:]) > 0.5
    files = [encoded(query) for query in queries]
    for source in in_every_format(tmp_path, images, labels):
        found = load(source, shape=images.shape[1:], **options)
        votes = Index.build(found.images, found.labels, names=found.names).classify(files)
        np.testing.assert_array_equal(votes.labels, expected.labels, strict=True)
        np.testing.assert_array_equal(votes.neighbors.ids, expected.neighbors.ids)
        np.testing.assert_array_equal(votes.neighbors.distances, expected.neighbors.distances)


def test_a_references_own_file_finds_itself_by_name_at_distance_0(tmp_path):
    write_pictures(tmp_path, "a/small.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(400, 600, 3)).save(tmp_path / "a/turned.jpg", exif=exif)
    write(tmp_path / "b/deep.png", encoded(noise(30, 40).astype(np.uint16) * 200))
    write(tmp_path / "b/alpha.webp", encoded(noise(50, 20, 4), "WEBP"))
    found = load(tmp_path)
    index = Index.build(found.images, found.labels, names=found.names)
    paths = [tmp_path / name for name in found.names]
    with running({"own": index}) as server, Client(server.address) as client:
        for classifier, queries in product((index, client), (paths, [path.read_bytes() for path in paths])):
            nearest = classifier.search(queries, k=1)
            assert nearest.names[:, 0].tolist() == found.names.tolist()
            assert not nearest.distances.any()
