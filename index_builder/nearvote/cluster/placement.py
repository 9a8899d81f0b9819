"""Which node each replica of each shard starts on."""

from collections import Counter
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nearvote.contract import UnavailableError


class Place(NamedTuple):
    """Ray's options for one actor, and its even share of its node's CPUs."""

    options: dict[str, Any]
    threads: int


def worker_nodes() -> dict[str, int]:
    """The CPUs of each live node. A node that offers none, as head nodes often do, gets no work."""
    cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    if not any(cpus.values()):
        raise UnavailableError("The Ray cluster has no node with a CPU.")
    return {node: count for node, count in sorted(cpus.items()) if count}


def place(shards: int, replicas: int) -> list[list[Place]]:
    """Deal the actors out over the nodes. When a node dies, Ray picks the next one, away from the other replicas."""
    cpus = worker_nodes()
    nodes = list(cpus)
    homes = [[nodes[(shard * replicas + copy) % len(nodes)] for copy in range(replicas)] for shard in range(shards)]
    crowd = Counter(node for siblings in homes for node in siblings)
    return [
        [Place(_options(node, siblings), max(1, cpus[node] // crowd[node])) for node in siblings] for siblings in homes
    ]


def _options(home: str, siblings: list[str]) -> dict[str, Any]:
    others = sorted(set(siblings) - {home})
    return {
        "scheduling_strategy": NodeAffinitySchedulingStrategy(home, soft=True, _spill_on_unavailable=True),
        "label_selector": {"ray.io/node-id": f"!in({','.join(others)})"} if others else None,
        # Only a token, which keeps actors off nodes without CPUs. Whole CPUs would leave no room for a dead node's
        # shards, nor for the next version's during a reload.
        "num_cpus": 0.001,
    }
