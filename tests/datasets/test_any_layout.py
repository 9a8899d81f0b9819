"""A data set in a random layout comes back as exactly its pictures and labels, or is refused."""

import csv
import io
import json
import random
import shutil

from nearvote.contract import DatasetError
from nearvote.datasets import load
from tests.datasets.writers import encoded, noise, write, write_parquet

CLASSES = ["owl", "red fox", "猫", "bus", "a, b", "x.y", "NA", "with_mask", "007", "train_tracks"]
SPELLINGS = [{"train": "train"}, {"train": "train", "test": "test"}, {"train": "Training", "val": "valid"}]


def in_folders(rng, folder, items, splits):
    pattern = rng.choice(["{split}/{label}/{id}.png", "{label}/{split}/{id}.png", "{split}/{label}/raw/{id}.png"])
    nested = rng.random() < 0.3
    for split, name, label, content in items:
        path = pattern.format(split=splits[split], label=f"g{len(label) % 2}/{label}" if nested else label, id=name)
        write(folder / (path.replace("/raw", "") if nested else path), content)
    return {"label_from": "leaf"} if nested and rng.random() < 0.8 else {}


def beside_tables(rng, folder, items, splits):
    divided = rng.choice(["folders", "files", "column"])
    kind = rng.choice(["csv", "tsv", "jsonl", "json", "parquet"])
    cell = rng.choice(["{id}", "{id}.png", "{home}{id}.png", "/{home}{id}.png", "D:\\data\\{home}{id}.png"])
    image, label_header = rng.choice(["file_name", "image_id", "Foto"]), rng.choice(["label", "Class", "breed"])
    extra = rng.choice([{}, {}, {}, {"width": 6}, {"site": "north"}])
    home = rng.choice(["", "images/", "img/all/"])
    tables = {}
    for split, name, label, content in items:
        place = folder / (splits[split] if divided == "folders" else "")
        write(place / f"{home}{name}.png", content)
        record = {image: cell.format(home=home, id=name), label_header: label, **extra}
        record |= {"split": splits[split]} if divided == "column" else {}
        tables.setdefault(place / f"{splits[split] if divided == 'files' else 'meta'}.{kind}", []).append(record)
    for path, records in tables.items():
        headers = rng.sample(list(records[0]), len(records[0]))
        if kind == "parquet":
            write_parquet(path, {header: [record[header] for record in records] for header in headers})
        elif kind in ("json", "jsonl"):
            write(path, json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)))
        else:
            writer = csv.DictWriter(
                text := io.StringIO(), headers, delimiter="\t" if kind == "tsv" else rng.choice(",;")
            )
            writer.writeheader()
            writer.writerows(records)
            write(path, text.getvalue())
    return {}


def comes_back(seed, folder):
    rng = random.Random(seed)
    splits, classes = rng.choice(SPELLINGS), rng.sample(CLASSES, rng.randint(2, 4))
    drawn = [(split, label) for split in splits for label in classes for _ in range(rng.randint(1, 3))]
    rng.shuffle(drawn)
    images, naming = noise(len(drawn), 6, 6, seed=seed), rng.choice(["{}", "{:04}", "IMG {}", "a.{}"])
    items = [(split, naming.format(at), label, encoded(images[at])) for at, (split, label) in enumerate(drawn)]
    source = folder / "set"
    options = rng.choice([in_folders, beside_tables, beside_tables])(
        rng, source / rng.choice(["", "v1"]), items, splits
    )
    if rng.random() < 0.3:
        write(source / "README.txt", "Made for a test.")
    if rng.random() < 0.25:
        source = shutil.make_archive(source, rng.choice(["zip", "gztar"]), source)
    for split in splits:
        try:
            found = load(source, split, **options)
        except DatasetError:
            return False
        expected = [(image.tobytes(), label) for image, (own, label) in zip(images, drawn, strict=True) if own == split]
        got = zip((image.tobytes() for image in found.images), found.labels.tolist(), strict=True)
        assert sorted(got) == sorted(expected), seed
    return True


def test_random_layouts(tmp_path):
    loaded = [comes_back(seed, tmp_path / str(seed)) for seed in range(150)]
    assert sum(loaded) > 0.7 * len(loaded)
