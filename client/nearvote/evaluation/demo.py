"""The main job from end to end: build indexes, serve them, and evaluate them through the client."""

import json
import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from nearvote.client import Client
from nearvote.contract import ConflictError, Kind, Metric
from nearvote.datasets import Dataset, load
from nearvote.evaluation.measuring import evaluate
from nearvote.evaluation.reports import write_evaluation_report
from nearvote.evaluation.results import Evaluation
from nearvote.evaluation.targets import Target
from nearvote.images import Recipe
from nearvote.index import MANIFEST, Index, check_destination, stored_version
from nearvote.runtime import step
from nearvote.server import running

_log = logging.getLogger("nearvote")

_METRICS: tuple[Metric, ...] = ("l2", "l1")
_RECALLS: dict[Kind, list[float]] = {"flat": [1.0], "ivf": [0.9, 0.99], "sieve": [0.9, 0.99, 1.0]}
_INDEXES = {f"{kind}-{metric}": (kind, metric) for metric in _METRICS for kind in _RECALLS}
_REPORT = "report.html"
_RECORD = "demo-versions.json"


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
    versions = _claim(out, force)
    _build(load(data, threads=threads, **reading), out, versions, threads)
    with ExitStack() as stack:
        with step("Starting the server"):
            server = stack.enter_context(running({name: out / name for name in _INDEXES}, threads=threads))
        targets: dict[str, Target] = {}
        for name, (kind, metric) in reversed(_INDEXES.items()):
            # Exact answers are the same from every kind, and IVF is the slowest way to get them.
            client = stack.enter_context(Client(server.address, name))
            targets[name] = Target(name, client, recalls=_RECALLS[kind], exact=targets.get(f"sieve-{metric}"))
        _log.info("Evaluating them through a server on %s.", server.address)
        evaluation = evaluate([targets[name] for name in _INDEXES], data, limit=limit, threads=threads, **reading)
        write_evaluation_report(evaluation, out / _REPORT)
    return Demo(evaluation, out / "sieve-l2", out / _REPORT, _save_example(evaluation.runs[0].queries, out))


def _claim(out: Path, force: bool) -> dict[str, str]:
    """The demo replaces its own work freely, but nothing that another has made or changed. Returns its versions."""
    versions: dict[str, str] = json.loads((out / _RECORD).read_bytes()) if (out / _RECORD).exists() else {}
    for name in _INDEXES:
        is_own = (out / name / MANIFEST).exists() and stored_version(out / name) == versions.get(name)
        check_destination(out / name, force or is_own)
    if (out / _REPORT).exists() and not (versions or force):
        raise ConflictError(f"{out / _REPORT} is not the demo's. Give another --out, or --force to replace it.")
    return versions


def _build(train: Dataset, out: Path, versions: dict[str, str], threads: int | None) -> None:
    _log.info("Building %d indexes of %s references in %s.", len(_INDEXES), f"{len(train):,}", out)
    with step("Building indexes", len(_INDEXES)) as advance:
        for name, (kind, metric) in _INDEXES.items():
            index = Index.build(
                replace(train, content=train.images),  # decoded once for all, and taken as pixels
                metric=metric,
                kind=kind,
                threads=threads,
            )
            index.save(out / name, force=True)
            versions[name] = index.version
            draft = out / f"{_RECORD}.new"
            draft.write_text(json.dumps(versions))
            draft.replace(out / _RECORD)
            advance(1)


def _save_example(queries: Dataset, out: Path) -> Path | None:
    image = queries.images[0]
    if image.dtype != "uint8" or not Recipe.of(image.shape):
        return None
    Image.fromarray(image).save(out / "demo-query.png")
    return out / "demo-query.png"
