"""Building shards as Ray tasks."""

from collections.abc import Iterator

import ray

from nearvote.cluster.failures import check_shared, reraise
from nearvote.cluster.placement import worker_nodes
from nearvote.index.streaming import ShardJob
from nearvote.store.manifest import SegmentRecord

_STOP_SECONDS = 10
_PEAK = 3  # a build's memory, in multiples of its vectors


def run_jobs(threads: int | None, jobs: list[ShardJob]) -> Iterator[SegmentRecord]:
    """Run the jobs across the cluster. Ray repeats those whose worker or node dies."""
    cpus = worker_nodes()
    most = min(cpus.values())
    threads = min(threads or max(1, sum(cpus.values()) // len(jobs)), most)
    # One job a worker process, so that its memory goes back to the system.
    # It reserves a little less than it uses: each actor that is serving holds a token, so no node is ever wholly free.
    task = ray.remote(num_cpus=threads - 1 or 0.9, max_calls=1, scheduling_strategy="SPREAD")(_run)
    pending = [task.options(memory=_memory(job)).remote(job, threads) for job in jobs]
    try:
        while pending:
            shard = ray.get(pending[0])
            del pending[0]
            yield shard
    except ray.exceptions.RayError as error:
        reraise(error, "A shard could not be built")
    finally:
        # After a failure or Ctrl-C, nothing should go on writing to the folder. A forced cancel that meets a task's
        # end can crash Ray's driver.
        for result in pending:
            ray.cancel(result)
        if pending:
            ray.wait(pending, num_returns=len(pending), timeout=_STOP_SECONDS)


def _run(job: ShardJob, threads: int) -> SegmentRecord:
    check_shared(job.scratch)
    return job.run(threads)


def _memory(job: ShardJob) -> int:
    """What to reserve, so that a node takes no more jobs than fit. More than any node has free would wait for ever."""
    free = ray.available_resources().get("memory", 0) / sum(node["Alive"] for node in ray.nodes())
    return int(min(_PEAK * job.scratch.stat().st_size, free))
