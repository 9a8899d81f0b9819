"""What HTTP costs: `python -m benchmarks.http`, and `python -m benchmarks.http bounds`. The first needs `wrk`.

One image a request, from 16 connections and from one, beside a handler that reads the same body and answers `{}`.
Every server is a process of its own, and shares the machine's cores with wrk.
"""

import base64
import io
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import Table, in_turn, seconds
from benchmarks.servers import Served, process, serving
from benchmarks.workloads import first, published
from nearvote.contract import LIMITS, Array
from nearvote.index import Index

CONNECTIONS = 16
ROUNDS = 3
QUERIES = 1000

# Sends the bodies 0, 1, 2... of a folder in turn, and prints what it measured as JSON.
SCRIPT = """
local requests, turn = {}, 0
function init(arguments)
    for row = 1, tonumber(arguments[2]) do
        local file = io.open(arguments[1] .. "/" .. (row - 1), "rb")
        requests[row] = wrk.format("POST", nil, nil, file:read("*a"))
        file:close()
    end
end
function request() turn = turn % #requests + 1; return requests[turn] end
function done(summary, latency)
    local failed = summary.errors.status + summary.errors.read + summary.errors.write + summary.errors.timeout
    print(string.format("[%f, %f, %d]", summary.requests / summary.duration * 1e6, latency:percentile(50), failed))
end
"""


def serve_nothing() -> None:
    """An empty ASGI app on the server's own stack, until the parent ends this process."""
    import asyncio

    import uvloop

    from nearvote.server.http.connections import accepting

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"{}"})

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with accepting(app, listener, None, 300):
                print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
                await asyncio.Event().wait()

    uvloop.run(main())


@contextmanager
def served(folder: Path, **indexes: Index) -> Iterator[tuple[str, Served]]:
    for name, index in indexes.items():
        index.save(folder / name)
    with serving(*(folder / name for name in indexes), "--http-port", 0) as server:
        yield server.addresses["http_address"], server


def as_tensor(array: Array) -> bytes:
    tensor = {"data": base64.b64encode(array.tobytes()).decode(), "shape": array.shape, "type": array.dtype.name}
    return json.dumps({"tensor": tensor}).encode()


def as_vectors(array: Array) -> bytes:
    return json.dumps({"vectors": array.tolist()}).encode()


def as_png(array: Array) -> bytes:
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def post(connection: HTTPConnection, path: str, body: Any, **headers: str) -> Any:
    connection.request("POST", path, body, headers)
    return json.loads(connection.getresponse().read())


def wrk(address: str, path: str, bodies: Path, connections: int) -> tuple[float, float]:
    """The requests a second, and the median request's milliseconds."""
    command = ["wrk", "-t1", f"-c{connections}", "-d1s", "-s", bodies.parent / "turns.lua", f"http://{address}{path}"]
    report = subprocess.run([*command, "--", bodies, str(QUERIES)], capture_output=True, text=True, check=True).stdout
    rate, microseconds, failed = json.loads(report.splitlines()[-1])
    assert not failed, report
    return rate, microseconds / 1e3


def compare(folder: Path) -> None:
    fashion, embeddings, few = published("fashion"), first("dinov2", 20_000), first("fashion", 100)
    indexes = {
        "few": Index.build(few.references, few.labels),
        "fashion": Index.build(fashion.references, fashion.labels),
        "embeddings": Index.build(embeddings.references, embeddings.labels, metric="cosine", recall=0.99),
    }
    cases = [
        ("100 Fashion-MNIST images, a tensor", "few", fashion.queries, as_tensor),
        ("20,000 embeddings at recall 0.99, a tensor", "embeddings", embeddings.queries, as_tensor),
        ("The same as JSON numbers", "embeddings", embeddings.queries, as_vectors),
        ("60,000 Fashion-MNIST images, exact, a tensor", "fashion", fashion.queries, as_tensor),
        ("The same as a PNG", "fashion", fashion.queries, as_png),
    ]
    (folder / "turns.lua").write_text(SCRIPT)
    (bodies := folder / "bodies").mkdir()
    table = Table(
        *("Index and body", f"Calls a second, {CONNECTIONS} connections", "Empty handler's", "Ratio (target 0.7)"),
        *("Ratio if only the engine's time were added", "p50 of one connection, ms", "Empty handler's"),
    )
    with process(__spec__.name, "empty") as peer, served(folder, **indexes) as (ours, _):
        empty = peer.stdout.readline().strip()
        for title, name, queries, encode in cases:
            path, queries, index = f"/v1/indexes/{name}/classify", queries[:QUERIES], indexes[name]
            with closing(HTTPConnection(ours)) as connection:
                for row, label in enumerate(index.classify(queries, recall=1).labels):
                    (bodies / str(row)).write_bytes(body := encode(queries[row]))
                    assert post(connection, f"{path}?recall=1", body)["results"][0]["label"] == label
            rounds = [
                [wrk(address, path, bodies, count) for count in (CONNECTIONS, 1) for address in (ours, empty)]
                for _ in range(ROUNDS)
            ]
            (rate, empty_rate, _, _), (_, _, p50, empty_p50) = np.median(rounds, axis=0).T.tolist()
            engine = engine_seconds(index, list(map(as_png, queries)) if encode is as_png else queries)
            table.add(title, rate, empty_rate, rate / empty_rate, 1 / (1 + engine * empty_rate), p50, empty_p50)


def engine_seconds(index: Index, queries: Any) -> float:
    """What a query takes in process, on one thread, in the largest batches that the connections could make."""
    index.threads = 1
    batches = [queries[start : start + CONNECTIONS] for start in range(0, len(queries), CONNECTIONS)]
    return in_turn({"all": lambda: [index.classify(batch).top(3) for batch in batches]})["all"] / len(queries)


def filled(start: bytes, unit: bytes, end: bytes) -> bytes:
    return start + unit * ((LIMITS.message_bytes - 1000) // len(unit)) + end


def bounds(folder: Path) -> None:
    """Send the costliest requests that the limits let through or stop, while an ordinary caller goes on."""
    fashion, path = published("fashion"), "/v1/indexes/fashion/classify"
    part = b'--cut\r\nContent-Disposition: form-data; name="images"\r\n\r\n\r\n'
    row = json.dumps((fashion.queries[0].ravel() + 0.25).tolist()).encode()
    loads: dict[str, Callable[[], Any]] = {
        "64 MiB of empty strings": lambda: filled(b'{"images": [', b'"",', b'""]}'),
        "64 MiB of zeros": lambda: filled(b'{"vectors": [', b"0,", b"0]}"),
        "64 MiB of numbers, in rows too short": lambda: filled(
            b'{"vectors": [', b"[%b1]," % (b"0.1234567," * 500), b"[]]}"
        ),
        "64 MiB of one base64 string": lambda: filled(b'{"images": ["', b"AAAA", b'"]}'),
        "64 MiB of empty parts": lambda: filled(b"", part, b"--cut--"),
        "16,384 empty parts": lambda: part * (1 << 14) + b"--cut--",
        "A chunked body without end": lambda: (bytes(1 << 20) for _ in range(200)),
        "10,000 images as numbers": lambda: b'{"vectors": [%b]}' % b",".join([row] * 10_000),
    }
    with served(folder, fashion=Index.build(fashion.references, fashion.labels)) as (address, server):

        @contextmanager
        def watched(title: str) -> Iterator[list[str]]:
            outcomes, times, over = [], [], threading.Event()

            def call_on() -> None:
                with closing(HTTPConnection(address)) as connection:
                    while not over.wait(0.002):
                        times.append(seconds(lambda: post(connection, path, as_tensor(fashion.queries[0]))["results"]))

            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # restarts the peak
            before, start = server.megabytes(), time.perf_counter()
            with ThreadPoolExecutor(1) as pool:
                caller = pool.submit(call_on)
                try:
                    yield outcomes
                finally:
                    over.set()
                caller.result()  # which raises if it was ever refused
            growth = server.megabytes("VmHWM") - before
            waits = statistics.median(times) * 1e3, max(times) * 1e3
            table.add(title, ", ".join(outcomes), time.perf_counter() - start, round(growth), *waits)

        def send(body: Any) -> str:
            with closing(HTTPConnection(address)) as connection:
                reply = post(connection, path, body, **{"content-type": "multipart/form-data; boundary=cut"})
            return reply["error"]["reason"] if "error" in reply else "answered"

        table = Table("Load", "Outcome", "Seconds", "Peak memory grew, MB", "Ordinary call, p50 ms", "Slowest, ms")
        with watched("None"):
            time.sleep(1)
        for title, make in loads.items():
            body = make()
            with watched(title) as outcomes:
                outcomes.append(send(body))
        host, port = address.split(":")
        stalled = f"POST {path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {LIMITS.message_bytes}\r\n\r\n".encode()
        for title, data in {
            "2,000 idle connections": b"",
            "2,000 uploads that stall": stalled + bytes(1 << 16),
        }.items():
            with ExitStack() as stack, watched(title):
                for _ in range(2000):
                    with suppress(ConnectionError):
                        stack.enter_context(socket.create_connection((host, int(port)))).sendall(data)
                time.sleep(0.5)


def main() -> None:
    if sys.argv[1:] == ["empty"]:
        serve_nothing()
    with tempfile.TemporaryDirectory() as folder:
        (bounds if sys.argv[1:] == ["bounds"] else compare)(Path(folder))


if __name__ == "__main__":
    main()
