"""Feeds mutated files to the parsers that nearvote wrote itself.

    pip install atheris
    python -m fuzz.parsers CORPUS_DIR -max_total_time=600

The first byte of an input chooses the parser. A finding is a call that takes over 10 seconds or 2 GB, an error that is
not nearvote's, or one that only wraps a slip in its code. libFuzzer saves the input; give that file to run it again.
"""

import io
import logging
import pickle
import struct
import sys
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["nearvote"]):
    import nearvote.datasets.discovery  # noqa: F401 - it would load later, unobserved
    from nearvote.contract import NearvoteError
    from nearvote.datasets import load
    from nearvote.images import Recipe, decode, plain  # noqa: F401

SLIPS = (AssertionError, AttributeError, LookupError, NameError, StopIteration, TypeError, ValueError, ArithmeticError)
CAPS = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=4096"]


def written(save: Callable[[io.BytesIO], object]) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def picture(kind: str) -> bytes:
    return written(lambda file: Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).save(file, kind))


def zipped(file: io.BytesIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("a/1.png", "b/1.png"):
            archive.writestr(name, picture("PNG"))


def tarred(file: io.BytesIO) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a/1.png"))


def read(name: str, folder: Path, data: bytes) -> None:
    (folder / name).write_bytes(data)
    try:
        if name.startswith("names"):
            load(folder / "labelled.npz", class_names=folder / name)
        else:
            load(folder / name).images  # noqa: B018
    except NearvoteError as error:
        # Binary formats lean on their libraries' own errors. Text goes through our code alone.
        cause = error.__cause__
        is_ours = name.endswith(("csv", "txt", "json", "jsonl")) and type(cause).__module__ != "json.decoder"
        if is_ours and isinstance(cause, SLIPS) and not isinstance(cause, UnicodeError | NearvoteError):
            raise


def decoded(_: Path, data: bytes) -> None:
    try:
        decode([data], Recipe(4, 4, 3), threads=1)
    except NearvoteError:
        return


PARSERS: list[tuple[Callable[[Path, bytes], None], list[bytes]]] = [
    (
        partial(read, "t.csv"),
        [
            b"label,a,b\nx,1,2\ny,3.5,4\n",
            b"Title\n\nid;split;class\np1;train;x\np2;test;y\n",
            b'label,v\nx,"[1, 2]"\ny,"[3, 4]"\n',
            b"file,a,b\np1.png,0,1\np2.png,1,0\n",
            b"0,5,6,7\n1,9,2,3\n0,4,4,8\n1,2,7,1\n",
        ],
    ),
    (partial(read, "t.txt"), [b"images/p1.png 0\nimages/p2.png 1\n"]),
    (partial(read, "t.jsonl"), [b'{"file": "p1.png", "label": "x"}\n{"file": "p2.png", "label": ["y"]}\n']),
    (partial(read, "t.json"), [b'{"p1": "x", "p2": {"label": 2}}', b'[{"v": [1, 2.5], "label": 1}]', b'{"x": ["p1"]}']),
    (partial(read, "names.csv"), [b'id,name\n0,x\n1,"y, z"\n', b"x\ny\n"]),
    (partial(read, "names.json"), [b'{"id2label": {"0": "x", "1": "y"}}', b'[["0", "x"], ["1", "y"]]']),
    (partial(read, "train-images-idx3-ubyte"), [struct.pack(">HBB3I", 0, 8, 3, 2, 2, 2) + bytes(8)]),
    (partial(read, "images.npy"), [written(lambda file: np.save(file, np.ones((2, 3))))]),
    (partial(read, "t.npz"), [written(lambda file: np.savez(file, x=np.ones((2, 3)), y=[0, 1]))]),
    (partial(read, "data_batch_1"), [pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [0]}, 2)]),
    (partial(read, "t.zip"), [written(zipped)]),
    (partial(read, "t.tar"), [written(tarred)[:1536]]),
    (decoded, [picture("PNG"), picture("JPEG")]),
]


def prepare(folder: Path) -> None:
    """The files that the fuzzed ones refer to."""
    (folder / "images").mkdir()
    for name in ("p1.png", "p2.png"):
        (folder / "images" / name).write_bytes(picture("PNG"))
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">HBBI", 0, 8, 1, 2) + bytes(2))
    np.save(folder / "labels.npy", [0, 1])
    np.savez(folder / "labelled.npz", x=np.ones((2, 3)), y=[0, 1])


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    if not (corpus := Path(sys.argv[1])).exists():
        corpus.mkdir(parents=True)
        for at, (_, seeds) in enumerate(PARSERS):
            for number, seed in enumerate(seeds):
                (corpus / f"seed-{at}-{number}").write_bytes(bytes([at]) + seed)
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch))
        atheris.Setup(
            [sys.argv[0], *CAPS, *sys.argv[1:]],
            lambda data: data and PARSERS[data[0] % len(PARSERS)][0](folder, data[1:]),
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
