"""A real cluster on this machine: a head without CPUs, and two nodes that hold the shards."""

import os
import signal
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

from nearvote.cluster import build_on_ray, open_on_ray
from nearvote.cluster.connection import keep_private
from nearvote.contract import DamagedIndexError, DeadlineError, InvalidInputError, StorageError, UnavailableError
from nearvote.index import Index
from nearvote.runtime import until
from tests import oracle
from tests.cluster.sealed.waiting import wait_until

# Ray leaves files and processes for the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(2, size=(301, 3, 4), dtype=np.uint8) * 255  # few distinct distances, so ties everywhere
QUERIES = RNG.integers(2, size=(40, 3, 4), dtype=np.uint8) * 255
LABELS = RNG.choice(["a", "b", "c"], 301)
WHOLE = Index.build(IMAGES, LABELS, kind="sieve", threads=1)


@pytest.fixture(scope="module")
def cluster():
    keep_private()
    import ray
    from ray.cluster_utils import Cluster

    from nearvote.cluster.local_node import without_dashboard

    with without_dashboard():
        # Ray's defaults take half a minute to call a node dead.
        impatient = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "health_check_failure_threshold": 4,
        }
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": impatient})
        for _ in range(2):
            cluster.add_node(num_cpus=1)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(scope="module")
def folder(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    build_on_ray(folder, cluster.address, IMAGES, LABELS, names=range(301), shards=2, kind="sieve")
    return folder


def replicas_of(index):
    return [member.segment.remote.replicas for member in index._store.snapshot.members if member.segment.remote]


def actors(index):
    """For each shard, the process and node of each replica."""
    import ray

    def where(_):
        return os.getpid(), ray.get_runtime_context().get_node_id()

    shards = replicas_of(index)
    return [[ray.get(replica.actor.__ray_call__.remote(where)) for replica in copies] for copies in shards]


def kill_node(cluster, node_id):
    cluster.remove_node(next(node for node in cluster.worker_nodes if node.node_id == node_id), allow_graceful=False)


def all_up(index):
    return all(replica.up for copies in replicas_of(index) for replica in copies)


@contextmanager
def under_load(index):
    """Two threads classify without pause. Yields the outcomes so far: "right", "wrong", "refused" or an error."""
    expected, outcomes, stop = WHOLE.classify(QUERIES, 9), [], threading.Event()

    def call():
        while not stop.wait(0.01):
            try:
                votes = index.classify(QUERIES, 9)
                same = (votes.neighbors.ids == expected.neighbors.ids).all() and (votes.labels == expected.labels).all()
                outcomes.append("right" if same else "wrong")
            except UnavailableError:
                outcomes.append("refused")
            except Exception as error:
                outcomes.append(error)

    threads = [threading.Thread(target=call, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        wait_for_answers(outcomes)
        yield outcomes
    finally:
        stop.set()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive(), "a call hangs"


def wait_for_answers(outcomes):
    start = len(outcomes)
    wait_until(lambda: outcomes[start:][-20:] == ["right"] * 20)


@pytest.fixture(scope="module")
def index(cluster, folder):
    with closing(open_on_ray(folder, cluster.address)) as index:
        yield index


@pytest.mark.parametrize("k", [1, 9, 151, 301])
def test_answers_equal_the_unsharded_ones(index, k):
    ids, distances = oracle.nearest(IMAGES, QUERIES, k, "l2")
    votes = index.classify(QUERIES, k)
    np.testing.assert_array_equal(votes.neighbors.ids, ids)
    np.testing.assert_array_equal(votes.neighbors.distances, distances)
    np.testing.assert_array_equal(votes.neighbors.names, ids.astype(str))
    np.testing.assert_array_equal(votes.probabilities, WHOLE.classify(QUERIES, k).probabilities)


def test_it_is_an_index_like_any_other(index, folder):
    assert index.info() == Index.open(folder).info()
    assert len({node for ((_, node),) in actors(index)}) == 2
    many = np.tile(QUERIES, (60, 1, 1)) * 0.9  # large enough to travel through Ray's object store
    np.testing.assert_array_equal(index.search(many).ids, WHOLE.search(many).ids)
    np.testing.assert_array_equal(index.images_of([300, 0, 150]), IMAGES[[300, 0, 150]])
    assert index.search(QUERIES[0], recall=0.9).ids.shape == (1, 5)
    with pytest.raises(InvalidInputError, match="row 0"):
        index.search_vectors(np.full((1, 12), np.nan), index.resolve())
    assert index.healthy()


def test_shards_take_changes_and_filters_and_keep_their_actors(cluster, tmp_path):
    attributes = {"third": np.arange(301) % 3}
    build_on_ray(tmp_path, cluster.address, IMAGES, LABELS, attributes=attributes, shards=2, kind="sieve")
    everything, kept = np.concatenate([IMAGES, QUERIES[:20]]), np.r_[7:321]

    def check(index):
        for where, rows in ((None, kept), ({"third": 1}, kept[(kept % 3 == 1) & (kept < 301)])):
            expected = rows[oracle.nearest(everything[rows], QUERIES, 9, "l2")[0]]
            np.testing.assert_array_equal(index.search(QUERIES, 9, where=where).ids, expected)

    with open_on_ray(tmp_path, cluster.address, writable=True) as index:
        before = actors(index)
        index.add(QUERIES[:20], LABELS[:20])
        index.remove(list(range(7)))
        check(index)
        with open_on_ray(tmp_path, cluster.address) as reloaded:
            check(reloaded)
            assert actors(reloaded) == before
        assert actors(index) == before
        index.compact()
        check(index)
        assert len(actors(index)) == 2
        assert actors(index) != before
    check(Index.open(tmp_path))


def test_a_calls_deadline_holds_when_an_actor_falls_silent_and_its_replica_takes_over(cluster, folder):
    with closing(open_on_ray(folder, cluster.address, replicas=2)) as index:
        pid = actors(index)[0][0][0]
        os.kill(pid, signal.SIGSTOP)
        try:
            with (
                pytest.raises(DeadlineError, match=f"Shard {replicas_of(index)[0][0].shard}"),
                until(time.monotonic() + 2),
            ):
                index.search(QUERIES)
            with until(time.monotonic() + 30):
                np.testing.assert_array_equal(index.search(QUERIES).ids, WHOLE.search(QUERIES).ids)
        finally:
            os.kill(pid, signal.SIGCONT)
        wait_until(lambda: all_up(index))


def test_with_one_replica_service_returns_by_itself(cluster, index):
    (pid, _), (_, node) = (copies[0] for copies in actors(index))
    with under_load(index) as outcomes:
        for kill in (lambda: os.kill(pid, signal.SIGKILL), lambda: kill_node(cluster, node)):
            kill()
            wait_until(lambda: not index.healthy())
            wait_until(index.healthy)
            wait_for_answers(outcomes)
    assert set(outcomes) == {"right", "refused"}
    index.close()
    assert not index.healthy()
    with pytest.raises(UnavailableError, match="closed"):
        index.search(QUERIES)
    cluster.add_node(num_cpus=1)


def test_with_two_replicas_no_call_fails(cluster, folder):
    with closing(open_on_ray(folder, cluster.address, replicas=2)) as index, under_load(index) as outcomes:
        os.kill(actors(index)[0][0][0], signal.SIGKILL)
        wait_until(lambda: not all_up(index))
        wait_until(lambda: all_up(index))
        assert [len({node for _, node in copies}) for copies in actors(index)] == [2, 2]

        kill_node(cluster, actors(index)[0][1][1])
        wait_until(lambda: not all_up(index))
        wait_for_answers(outcomes)
        assert index.healthy()

        cluster.add_node(num_cpus=1)
        wait_until(lambda: all_up(index))
        assert [len({node for _, node in copies}) for copies in actors(index)] == [2, 2]
    assert set(outcomes) == {"right"}


def test_a_folder_that_the_nodes_do_not_share_is_named(cluster, tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    only_here = f"/proc/self/fd/{os.dup2(descriptor, 900)}/index"
    with pytest.raises(StorageError, match="all nodes share"):
        build_on_ray(only_here, cluster.address, IMAGES, LABELS, shards=2)


def test_a_damaged_shard_is_named(cluster, tmp_path):
    WHOLE.save(tmp_path)
    path = next(tmp_path.glob("*engine-references*"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DamagedIndexError, match=path.name):
        open_on_ray(tmp_path, cluster.address)
