"""The main job from end to end: build indexes, serve them, and evaluate them through the client."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image

from nearvote.client import Client
from nearvote.contract import Kind, Metric
from nearvote.datasets import Dataset, load
from nearvote.evaluation.measuring import evaluate
from nearvote.evaluation.reports import write_evaluation_report
from nearvote.evaluation.results import Evaluation
from nearvote.evaluation.targets import Target
from nearvote.index import MANIFEST, Index, stored_version
from nearvote.runtime import step
from nearvote.server import running

_log = logging.getLogger("nearvote")

_METRICS: tuple[Metric, ...] = ("l2", "l1")
_KINDS: tuple[Kind, ...] = ("flat", "ivf", "sieve")
_RECALLS = {"flat": [1.0], "ivf": [0.9, 0.99], "sieve": [0.9, 0.99, 1.0]}


@dataclass(frozen=True)
class Demo:
    """What the demo measured, and what it left to try things on."""

    evaluation: Evaluation
    index: Path
    report: Path
    picture: Path | None  # one of the queries, unless they are not 8-bit images


def run_demo(
    data: str | os.PathLike[str],
    out: Path,
    *,
    limit: int | None = None,
    force: bool = False,
    threads: int | None = None,
    **reading: Any,
) -> Demo:
    """Store an index of each kind and metric in `out`, and evaluate them all on up to `limit` queries."""
    folders = _build(load(data, **reading), out, force, threads)
    with ExitStack() as stack:
        with step("Starting the server"):
            server = stack.enter_context(running(folders, threads=threads))
        _log.info("Serving %d indexes on %s.", len(folders), server.address)
        clients = {name: stack.enter_context(closing(Client(server.address, name))) for name in folders}
        targets = []
        for metric in _METRICS:
            # Exact answers are the same from every kind, and IVF is the slowest way to get them.
            exact = Target(f"sieve-{metric}", clients[f"sieve-{metric}"], recalls=_RECALLS["sieve"])
            for kind in _KINDS[:-1]:
                name = f"{kind}-{metric}"
                targets.append(Target(name, clients[name], recalls=_RECALLS[kind], exact=exact))
            targets.append(exact)
        evaluation = evaluate(targets, data, limit=limit, **reading)
        write_evaluation_report(evaluation, out / "report.html")
    return Demo(evaluation, folders["sieve-l2"], out / "report.html", _save_example(evaluation.runs[0].queries, out))


def _build(train: Dataset, out: Path, force: bool, threads: int | None) -> Mapping[str, Path]:
    """The demo replaces its own indexes freely, but not one that anything else has made or changed."""
    record = out / "demo-versions.json"
    own: dict[str, str] = json.loads(record.read_bytes()) if record.exists() else {}
    _log.info("Building six indexes of %s references in %s.", f"{len(train):,}", out)
    folders = {}
    with step("Building indexes", len(_METRICS) * len(_KINDS)) as advance:
        for metric, kind in product(_METRICS, _KINDS):
            name = f"{kind}-{metric}"
            folder = folders[name] = out / name
            index = Index.build(
                train.images, train.labels, names=train.names, metric=metric, kind=kind, threads=threads
            )
            index.save(
                folder, force=force or ((folder / MANIFEST).exists() and stored_version(folder) == own.get(name))
            )
            own[name] = index.version
            record.with_suffix(".new").write_text(json.dumps(own))
            record.with_suffix(".new").replace(record)
            advance(1)
    return folders


def _save_example(queries: Dataset, out: Path) -> Path | None:
    image = queries.images[0]
    if image.dtype != "uint8" or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
        return None
    Image.fromarray(image).save(out / "demo-query.png")
    return out / "demo-query.png"
