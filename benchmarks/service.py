"""What the service costs: `python -m benchmarks.service`, and `python -m benchmarks.service overload`.

Exact L2 on Fashion-MNIST through `Client`, beside a grpcio server that does nothing and FAISS's fastest exact
index behind a plain handler. Every server is a process of its own, and shares the machine's cores with the callers.
"""

import asyncio
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import Table, data_dir, in_turn, seconds
from benchmarks.servers import Served, process, serving
from nearvote.client import AsyncClient, Client
from nearvote.contract import Array, NearvoteError
from nearvote.datasets import Dataset, load
from nearvote.index import Index

K = 5
CALLERS = 16
ROUNDS = 5
ROUND_SECONDS = 0.6

OVERLOAD = 5
OVERLOAD_SECONDS = 60
OVERLOAD_BATCH = 250


def fashion(split: str) -> Dataset:
    return load(data_dir() / "FashionMNIST", split)


def run_peer(kind: str) -> None:
    """Serve one method, bytes in and bytes out, until the parent ends this process."""

    def start(server, handle):
        server.add_registered_method_handlers("peer", {"Call": grpc.unary_unary_rpc_method_handler(handle)})
        print(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", flush=True)
        return server.start()

    async def serve_nothing():
        async def nothing(request, context):
            return b""

        server = grpc.aio.server()
        await start(server, nothing)
        await server.wait_for_termination()

    if kind == "asyncio":
        import uvloop

        uvloop.run(serve_nothing())
    server = grpc.server(ThreadPoolExecutor(CALLERS))
    start(server, faiss_handler() if kind == "faiss" else lambda request, context: b"")
    server.wait_for_termination()


def faiss_handler() -> Callable[[bytes, object], bytes]:
    import faiss

    train = fashion("train")
    references = train.images.reshape(len(train), -1).astype(np.float32)
    flat = faiss.index_factory(references.shape[1], f"PCA{references.shape[1]},FlatL2Panorama16")
    flat.train(references)
    flat.add(references)

    def classify(request, context):
        _, ids = flat.search(np.frombuffer(request, np.uint8).astype(np.float32)[None], K)
        return bytes([np.bincount(train.labels[ids[0]]).argmax()])

    return classify


@contextmanager
def served(index: Index, *arguments: object) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as folder:
        index.save(folder)
        with serving(folder, *arguments) as server:
            yield server


def plain_call(stack: ExitStack, kind: str) -> Callable[..., bytes]:
    """Start a peer, and give its method."""
    peer = stack.enter_context(process(__spec__.name, "peer", kind))
    channel = stack.enter_context(grpc.insecure_channel(peer.stdout.readline().strip()))
    return channel.unary_unary("/peer/Call", _registered_method=True)


def call_for_a_round(call: Callable[[int], object], rows: Iterator[int], callers: int) -> tuple[list[float], float]:
    """Each call's seconds, and the calls a second."""
    times: list[float] = []

    def caller() -> None:
        while time.perf_counter() < start + ROUND_SECONDS:
            times.append(seconds(partial(call, next(rows))))

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        for done in [pool.submit(caller) for _ in range(callers)]:
            done.result()
    return times, len(times) / (time.perf_counter() - start)


def race(calls: dict[str, Callable[[int], object]], rows: Iterator[int]) -> list[dict[str, float]]:
    """Each call's p50 and p99 in ms from one caller, and its rate from many: medians of rounds taken in turn."""
    p50, p99, rate = ({name: [] for name in calls} for _ in range(3))
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            times = call_for_a_round(call, rows, 1)[0]
            p50[name].append(float(np.median(times)) * 1e3)
            p99[name].append(float(np.quantile(times, 0.99)) * 1e3)
        for name, call in calls.items():
            rate[name].append(call_for_a_round(call, rows, CALLERS)[1])
    return [{name: statistics.median(v[1:]) for name, v in rounds.items()} for rounds in (p50, p99, rate)]


def compare(index: Index, images: Array) -> None:
    expected = index.classify(images, K).labels
    answers: dict[str, list[tuple[int, object]]] = {"nearvote": [], "faiss": [], "threads": [], "asyncio": []}
    with ExitStack() as stack:
        client = stack.enter_context(Client(stack.enter_context(served(index)).address))
        calls = {"nearvote": lambda row: answers["nearvote"].append((row, client.classify(images[row], K).labels))}
        for kind in list(answers)[1:]:
            method = plain_call(stack, kind)
            calls[kind] = lambda row, method=method, kept=answers[kind]: kept.append(
                (row, method(images[row].tobytes(), timeout=30))
            )

        rows = iter(np.tile(np.arange(len(images)), 100).tolist())
        p50, p99, rate = race(calls, rows)

        def checked(labels: Array) -> None:
            assert (labels == expected[: len(labels)]).all()

        batch = in_turn(
            {
                "in process": lambda: checked(index.classify(images, K).labels),
                "through Client": lambda: checked(client.classify(images, K).labels),
                "one at a time on a stream": lambda: checked(
                    np.concatenate([votes.labels for votes in client.classify_stream(images[:2000], K)])
                ),
            },
            ROUNDS,
        )

    assert all(labels[0] == expected[row] for row, labels in answers["nearvote"])
    lowest = index.classify(images, K, ties="lowest").labels
    assert np.mean([reply[0] == lowest[row] for row, reply in answers["faiss"]]) > 0.99

    table = Table("Server", "p50, ms", "p99, ms", f"Calls a second, {CALLERS} callers")
    for name, title in zip(calls, ("nearvote", "FAISS Panorama", "empty, threads", "empty, asyncio"), strict=True):
        table.add(title, p50[name], p99[name], rate[name])
    table = Table("Batch", "Images a second")
    for name, taken in batch.items():
        table.add(name, (2000 if "stream" in name else len(images)) / taken)
    table = Table("Ratio", "Measured", "Target")
    table.add(
        "p50 over the faster empty server's", p50["nearvote"] / min(p50["threads"], p50["asyncio"]), "1.5 at most"
    )
    table.add("Calls a second over its", rate["nearvote"] / max(rate["threads"], rate["asyncio"]), "1.5")
    table.add("Batch over in process", batch["in process"] / batch["through Client"], "0.8")
    table.add("FAISS's p50 over ours", p50["faiss"] / p50["nearvote"], "")
    table.add("Calls a second over FAISS's", rate["nearvote"] / rate["faiss"], "")


async def overload(server: Served, images: Array, expected: Array) -> None:
    """Offer batches at a fixed rate, whatever comes back, and watch memory, single calls and health meanwhile."""
    outcomes: Counter[str] = Counter()
    rng = np.random.default_rng(0)

    async def call(client: AsyncClient, size: int, what: str) -> float:
        first, start = int(rng.integers(len(images) - size)), time.perf_counter()
        try:
            labels = (await client.classify(images[first : first + size], K)).labels
            outcomes[f"{what} {'right' if (labels == expected[first : first + size]).all() else 'WRONG'}"] += 1
        except NearvoteError as error:
            outcomes[f"{what} {error.reason}"] += 1
        return time.perf_counter() - start

    async def offer(rate: float) -> None:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as calls:
            for number in range(int(rate * OVERLOAD_SECONDS)):
                await asyncio.sleep(start + number / rate - time.perf_counter())
                calls.create_task(call(flood, OVERLOAD_BATCH, "batch"))
            outcomes["seconds of offering"] = round(time.perf_counter() - start)
            offered.set()

    address, offered = server.address, threading.Event()
    async with AsyncClient(address) as flood, AsyncClient(address) as probe, grpc.aio.insecure_channel(address) as side:
        check = health_pb2_grpc.HealthStub(side).Check
        start = time.perf_counter()
        for _ in range(3):  # few enough at once for the queue to refuse none
            await asyncio.gather(*(call(flood, OVERLOAD_BATCH, "warm-up") for _ in range(100)))
        capacity = outcomes["warm-up right"] / (time.perf_counter() - start)
        idle = statistics.median([await call(probe, OVERLOAD_BATCH, "warm-up") for _ in range(20)])
        print(f"Capacity: {capacity:.0f} calls of {OVERLOAD_BATCH} images a second. Offering {OVERLOAD} times that.")

        load_task = asyncio.create_task(offer(OVERLOAD * capacity))
        table = Table("Second", "Resident MB", "Queued calls", "Single call p50, ms", "Slowest health check, ms")
        start = time.perf_counter()
        while not offered.is_set():
            singles, checks, until = [], [], time.perf_counter() + OVERLOAD_SECONDS / 6
            while time.perf_counter() < until and not offered.is_set():
                singles.append(await call(probe, 1, "single"))
                asked = time.perf_counter()
                assert (await check(health_pb2.HealthCheckRequest())).status == health_pb2.HealthCheckResponse.SERVING
                checks.append(time.perf_counter() - asked)
                await asyncio.sleep(0.1)
            memory, queued = (
                server.metric(name) for name in ("process_resident_memory_bytes", "nearvote_queued_calls")
            )
            row = memory / 1e6, int(queued), statistics.median(singles) * 1e3, max(checks) * 1e3
            table.add(round(time.perf_counter() - start), *row)
        start = time.perf_counter()
        await call(probe, OVERLOAD_BATCH, "first after")
        await load_task
        drained = time.perf_counter() - start
        after = statistics.median([await call(probe, OVERLOAD_BATCH, "after") for _ in range(20)])
    print(
        f"\nThe queue emptied in {drained:.1f} s. A batch took {idle * 1e3:.1f} ms before and {after * 1e3:.1f} after."
    )
    print(dict(outcomes))
    assert all(name.endswith(("right", "OVERLOADED", "offering")) for name in outcomes)


def main() -> None:
    if sys.argv[1:2] == ["peer"]:
        run_peer(sys.argv[2])
    train, images = fashion("train"), fashion("test").images
    index = Index.build(train.images, train.labels)
    if sys.argv[1:] == ["overload"]:
        with served(index) as server:
            asyncio.run(overload(server, images, index.classify(images, K).labels))
    else:
        compare(index, images)


if __name__ == "__main__":
    main()
