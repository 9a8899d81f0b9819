"""Approximate search beside tuned peers: `python -m benchmarks.approximate [WORKLOAD...] [--results FILE]`.

Each peer's settings are swept on the very queries that judge its recall, which favours it. nearvote is only told the
recall. `--plot FILE` draws the results file, and runs nothing.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, seconds
from benchmarks.peers import Peers
from benchmarks.rates import Contender, distances_to, race, recall_of
from benchmarks.workloads import WORKLOADS, Workload, rows
from nearvote.index import Index
from nearvote.runtime import cpu_budget

K = 10
TARGETS = (0.95, 0.99)
_SWEEP_QUERIES = 1000
_FINALISTS = 4


def compare(table: Table, name: str, workload: Workload, metric: str) -> list[dict]:
    """Add one workload's rows, and return every point of the sweep."""
    references, images = workload.references, workload.queries[:_SWEEP_QUERIES]
    built = []
    build_seconds = seconds(lambda: built.append(Index.build(references, workload.labels, metric=metric)))
    index, peers, queries = built[0], Peers(references, metric, cpu_budget()), rows(images)
    exact, every_query = index.search(images, K), rows(workload.queries)

    def recall(ids: np.ndarray) -> float:
        # Only a neighbour outside the exact answer needs measuring, to see whether it ties.
        distances = np.zeros(ids.shape)
        for at, place in np.argwhere((ids[:, :, None] != exact.ids[: len(ids), None, :]).all(axis=2)):
            distances[at, place] = distances_to(references, images[at:], ids[at : at + 1, place, None], metric).item()
        return recall_of(distances, exact.distances)

    points, searches = [], {}

    def sample(peer: str, setting: str, search, batch: np.ndarray) -> dict:
        answers = []
        rate = len(batch) / seconds(lambda: answers.append(search(batch)))
        point = {"data": name, "metric": metric, "peer": peer, "setting": setting}
        points.append(point | {"recall": round(recall(answers[0]), 4), "rate": round(rate)})
        searches[f"{peer} ({setting})"] = search, points[-1]
        return points[-1]

    for peer in peers.approximate():
        before = 0.0
        for setting, search in peer.settings.items():
            reached = sample(peer.name, setting, partial(search, k=K), queries)["recall"]
            if reached >= TARGETS[-1] or reached - before < 0.0003:
                break
            before = reached

    for target in TARGETS:
        best_of_each = {}
        for label, (search, point) in sorted(searches.items(), key=lambda item: -item[1][1]["rate"]):
            if point["recall"] >= target:
                best_of_each.setdefault(point["peer"], (label, search))
        # The fastest in batches need not be the fastest alone, so every peer runs the single calls.
        for single, count in ((False, _FINALISTS), (True, None)):
            contenders = {
                label: Contender(search, every_query) for label, search in list(best_of_each.values())[:count]
            }
            contenders["nearvote"] = Contender(
                lambda batch, target=target: index.search(batch, K, recall=target).ids, workload.queries
            )
            timed = race(contenders, single=single, rounds=3 if single else 5)
            ours = timed.pop("nearvote")
            best = max(timed, key=lambda label: timed[label].rate)
            ratio = ours.rate / timed[best].rate
            table.add(
                name,
                metric,
                target,
                "single" if single else "batch",
                ours.rate,
                recall(ours.ids[:_SWEEP_QUERIES]),
                best,
                timed[best].rate,
                ratio,
            )
    table.add(
        name,
        metric,
        "",
        "build, s",
        build_seconds,
        "",
        "HNSW16",
        peers.build_seconds["HNSW16"],
        peers.build_seconds["HNSW16"] / build_seconds,
    )

    for asked in (0.7, 0.8, 0.9, 0.95, 0.97, 0.99, 0.995, 1):
        sample(
            "nearvote", f"recall={asked}", lambda batch, asked=asked: index.search(batch, K, recall=asked).ids, images
        )
    return points


def plot(points: list[dict], path: Path) -> None:
    """Draw each library's frontier of queries a second against recall."""
    from matplotlib.figure import Figure

    names, metrics = (list(dict.fromkeys(point[key] for point in points)) for key in ("data", "metric"))
    figure = Figure(figsize=(4 * len(names), 3.2 * len(metrics)), layout="constrained")
    grid = figure.subplots(len(metrics), len(names), squeeze=False, sharex=True)
    families = {
        "nearvote": "nearvote",
        "HNSW": "FAISS HNSW16",
        "IVF": "FAISS IVF256,Flat",
        "PCAR": "FAISS PCA + IVF + refine",
        "ScaNN": "ScaNN",
    }
    for row, metric in zip(grid, metrics, strict=True):
        for axes, name in zip(row, names, strict=True):
            for colour, (prefix, label) in enumerate(families.items()):
                own = [p for p in points if (p["data"], p["metric"]) == (name, metric) and p["peer"].startswith(prefix)]
                pairs = sorted(((point["recall"], point["rate"]) for point in own), reverse=True)
                frontier = [pair for at, pair in enumerate(pairs) if all(pair[1] > rate for _, rate in pairs[:at])]
                if frontier:
                    axes.plot(*zip(*frontier, strict=True), marker=".", color=f"C{colour}", label=label)
            axes.set(
                title=f"{name}, {metric}",
                xlabel="recall, k=10",
                ylabel="queries a second",
                yscale="log",
                xlim=(0.9, 1.002),
            )
            axes.grid(alpha=0.3)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(families))
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mnist", "fashion", "cifar"], help=", ".join(WORKLOADS))
    parser.add_argument("--results", type=Path, help="a file that each point is appended to, as a line of JSON")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.plot:
        plot([json.loads(line) for line in arguments.results.read_text().splitlines()], arguments.plot)
        return
    table = Table(
        "Data", "Metric", "Recall", "Calls", "nearvote, q/s", "Its recall", "Fastest peer", "Peer, q/s", "Ratio"
    )
    for name in arguments.workloads:
        for metric in ("l2", "l1"):
            points = compare(table, name, WORKLOADS[name](), metric)
            if arguments.results:
                with arguments.results.open("a") as file:
                    file.writelines(json.dumps(point) + "\n" for point in points)


if __name__ == "__main__":
    main()
