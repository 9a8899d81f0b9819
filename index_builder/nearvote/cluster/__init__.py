"""Sharded indexes on a Ray cluster. Ray is imported on first use, and only here."""

from functools import partial
from typing import Any, Unpack

from nearvote.cluster.connection import connect
from nearvote.contract import IndexInfo, Queries, whole_number
from nearvote.index import BuildOptions, Index, check_destination
from nearvote.index.building import plan_build
from nearvote.index.streaming import build_with
from nearvote.runtime import thread_count
from nearvote.store import Location, OpenManifest, as_folder

__all__ = ["build_on_ray", "open_on_ray"]


def open_on_ray(
    path: Location, address: str, *, replicas: int = 1, writable: bool = False, threads: int | None = None
) -> Index:
    """Hold each shard of a stored index in `replicas` actors, until the index is closed or this process ends.

    `address` is a cluster's `host:port`, `auto`, or `local` to start a private one. Every node must see the folder at
    the same path. `threads` is each actor's; by default the actors on a node share its CPUs evenly.
    """
    folder, replicas = as_folder(path).absolute(), whole_number("replicas", replicas)
    budget = thread_count(threads)
    OpenManifest(folder)  # a wrong path should not wait for Ray to start
    connect(address)
    from nearvote.cluster.serving import RayIndex

    return RayIndex.placed(folder, replicas, threads, writable, budget)


def build_on_ray(
    path: Location,
    address: str,
    images: Queries,
    labels: Any = None,
    *,
    names: Any = None,
    attributes: Any = None,
    force: bool = False,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> IndexInfo:
    """`build_stored`, with each shard built as a Ray task. Every node must see `path`; none needs the images."""
    budget = thread_count(threads)
    check_destination(path, force)
    plan = plan_build(images, labels, names, attributes, options)
    connect(address)
    from nearvote.cluster.building import run_jobs

    return build_with(partial(run_jobs, threads), path, plan, force, budget)
