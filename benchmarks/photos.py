"""Photographs: each effort's accuracy on Grocery, and its speed from JPEG files beside a plain transformers loop.

python -m benchmarks.photos [accuracy] [speed] [--efforts fast balanced best] [--keep FOLDER]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Table, data_dir, in_turn
from nearvote.contract import Array
from nearvote.datasets import load
from nearvote.features import DEFAULT_ENCODER
from nearvote.index import Index
from nearvote.runtime import cpu_budget

TIMED_PHOTOS = 32
PEER_BATCHES = (4, 16)


def built(effort: str, folder: Path) -> Index:
    """The index of the training photos that a user gets by giving only the effort."""
    if not (folder / effort).exists():
        Index.build(load(data_dir() / "grocery", label_from="leaf"), effort=effort).save(folder / effort)
    return Index.open(folder / effort)


def accuracy(indexes: dict[str, Index]) -> None:
    """On the test photos. The build has chosen by the training and validation photos alone."""
    test = load(data_dir() / "grocery", "test", label_from="leaf")
    table = Table("Effort", "Model", "Learned metric", "Accuracy", "Among the top 3")
    for effort, index in indexes.items():
        votes, info = index.classify(test), index.info()
        right, near = votes.labels == test.labels, (votes.top(3)[0] == test.labels[:, None]).any(axis=1)
        table.add(effort, info.features, info.learned, f"{right.mean():.1%}", f"{near.mean():.1%}")


def plain_loop() -> Callable[[int, Sequence[Path | Array]], None]:
    """`loop(batch_size, pictures)`: DINOv2 as transformers runs it, in float32 at 224 pixels, on all the threads."""
    import torch
    from transformers import AutoModel

    torch.set_num_threads(cpu_budget())
    model = AutoModel.from_pretrained(DEFAULT_ENCODER, dtype=torch.float32)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def pixels(picture: Path | Array) -> Array:
        with Image.open(picture) if isinstance(picture, Path) else Image.fromarray(picture) as image:
            return np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))

    @torch.inference_mode()
    def loop(batch_size: int, pictures: Sequence[Path | Array]) -> None:
        for start in range(0, len(pictures), batch_size):
            batch = torch.from_numpy(np.stack(list(map(pixels, pictures[start : start + batch_size]))))
            model(((batch / 255 - mean) / deviation).permute(0, 3, 1, 2)).pooler_output.numpy()

    return loop


def one_by_one(index: Index, files: Iterable[Path]) -> None:
    """Classify each photo in a call of its own."""
    for file in files:
        index.classify(file)


def speed(indexes: dict[str, Index]) -> None:
    """From files to labels, beside a loop that stops at the embeddings and has its better batch size."""
    files = sorted((data_dir() / "grocery" / "test").rglob("*.jpg"))
    files, loop = files[:: len(files) // TIMED_PHOTOS][:TIMED_PHOTOS], plain_loop()
    calls = {f"loop {size}": partial(loop, size) for size in (1, *PEER_BATCHES)}
    for effort, index in indexes.items():
        calls |= {f"{effort} batch": index.classify, f"{effort} single": partial(one_by_one, index)}
    for call in calls.values():
        call(files[:4])
    times = in_turn({name: partial(call, files) for name, call in calls.items()}, rounds=5)
    batch, single = min(times[f"loop {size}"] for size in PEER_BATCHES), times["loop 1"]
    table = Table("Effort", "Photos a second, in a batch", "Ratio", "One a call, ms", "Ratio")
    table.add("transformers", len(files) / batch, 1, 1000 * single / len(files), 1)
    for effort in indexes:
        ours, alone = times[f"{effort} batch"], times[f"{effort} single"]
        table.add(effort, len(files) / ours, batch / ours, 1000 * alone / len(files), single / alone)


PARTS = {"accuracy": accuracy, "speed": speed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, both")
    parser.add_argument("--efforts", nargs="+", default=["fast", "balanced", "best"])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the indexes for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = {effort: built(effort, arguments.keep or Path(scratch)) for effort in arguments.efforts}
        for part in arguments.parts or PARTS:
            PARTS[part](chosen)
