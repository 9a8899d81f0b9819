"""Writers of each format, from its description and with no code of the readers."""

import gzip
import io
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(image).save(file, kind)
    return file.getvalue()


def write_pictures(folder, *names):
    """A different 6x6 picture under each name."""
    images = noise(len(names), 6, 6)
    for name, image in zip(names, images, strict=True):
        write(folder / name, encoded(image))
    return images


def write_idx(folder, prefix, images, labels, mark="-", end=""):
    for role, array in (("images", images), ("labels", np.asarray(labels, np.uint8))):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        write(folder / f"{prefix}-{role}{mark}idx{array.ndim}-ubyte{end}", header + array.tobytes())


def write_cifar(folder, batches, classes, binary=False, protocol=2):
    """`batches` maps a file's name to its images and labels. With `train` or `test` among them it is CIFAR-100."""
    fine = not any("batch" in name for name in batches)
    for name, (images, labels) in batches.items():
        planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        if binary:
            records = np.column_stack([*[np.zeros(len(labels))] * fine, labels, planes]).astype(np.uint8)
            write(folder / f"{name}.bin", records.tobytes())
        else:
            extra = {"fine_labels": list(labels), "coarse_labels": [0] * len(labels)} if fine else {"labels": labels}
            write(folder / name, pickle.dumps({"data": planes, **extra}, protocol))
    if binary:
        write(folder / ("fine_label_names.txt" if fine else "batches.meta.txt"), "\n".join(classes) + "\n\n")
    else:
        meta = {"fine_label_names": classes, "coarse_label_names": ["all"]} if fine else {"label_names": classes}
        write(folder / ("meta" if fine else "batches.meta"), pickle.dumps(meta, protocol))


def pixel_rows(images, labels, header=True, last=False):
    """The cells of a table like Kaggle's MNIST."""
    flat = images.reshape(len(images), -1)
    rows = [[str(label), *map(str, row)] for label, row in zip(labels, flat.tolist(), strict=True)]
    rows = [["label", *(f"pixel{at}" for at in range(flat.shape[1]))]] * header + rows
    return [row[1:] + row[:1] for row in rows] if last else rows


def as_text(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def write_parquet(path, columns, classes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {"label": {"names": classes, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    parquet.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def image_column(files, paths=None):
    cells = [{"bytes": data, "path": paths and paths[at]} for at, data in enumerate(files)]
    return pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def check(dataset, images, labels):
    np.testing.assert_array_equal(dataset.images, images, strict=True)
    assert dataset.labels.tolist() == np.asarray(labels).tolist()
    assert dataset.labels.dtype == np.int64 or dataset.labels.dtype.kind == "U"
