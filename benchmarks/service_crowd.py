"""A well-behaved caller among every kind of ill-behaved one: `python -m benchmarks.service_crowd`.

The crowd is a process of its own at the lowest priority, since in life it would be on other machines. The caller sends
one Fashion-MNIST image at a time, 2 ms after the last answer, first to an idle server and then amid the crowd.
"""

import io
import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, repeat
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health_pb2
from PIL import Image

from benchmarks.harness import Table, data_dir, seconds
from benchmarks.servers import process, serving
from benchmarks.service import K, fashion
from nearvote.client import Client
from nearvote.contract import NearvoteError, wire
from nearvote.datasets import load
from nearvote.index import Index
from nearvote.v1 import classifier_pb2 as pb
from tests.server.support import connection, request, stalling

IDLE_SECONDS, CROWDED_SECONDS = 10, 40
CLASSIFY, WATCH = f"/{wire.SERVICE}/Classify", "/grpc.health.v1.Health/Watch"


def palette_picture(side: int) -> bytes:
    Image.new("P", (side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def crowd(address: str, metrics_address: str) -> None:
    """Misbehave until the parent ends this process, and say each second what has come of it."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    images, outcomes, held = np.asarray(fashion("test").images), Counter(), ExitStack()
    photo = min((data_dir() / "grocery").rglob("*.jpg")).read_bytes()

    def keep(name: str, act: Callable[[grpc.Channel], object], callers: int = 1, pause: float = 0) -> None:
        def loop(channel: grpc.Channel) -> None:
            while True:
                try:
                    act(channel)
                    outcomes[name, "OK"] += 1
                except grpc.RpcError as error:
                    outcomes[name, error.code().name] += 1
                time.sleep(pause)

        for _ in range(callers):
            threading.Thread(target=loop, args=[connection(address)], daemon=True).start()

    def calling(message: object, timeout: float = 30, method: str = CLASSIFY) -> Callable[[grpc.Channel], object]:
        written = message if isinstance(message, bytes) else message.SerializeToString()
        return lambda channel: list(channel.unary_stream(method)(written, timeout=timeout))

    def pipeline(channel: grpc.Channel, batch: pb.ClassifyRequest, count: int) -> grpc.Call:
        return channel.stream_stream(f"{CLASSIFY}Stream")(repeat(batch.SerializeToString(), count))

    def stall(_: grpc.Channel) -> None:
        with stalling(address, 40 << 20) as relay, connection(relay) as channel:
            calling(request([bytes(63 << 20)], "fashion"), 90)(channel)

    for _ in range(8):  # consumers that have paused
        held.callback(pipeline(connection(address), request(images[:100], "fashion", k=100), 10**6).cancel)
    for _ in range(200):
        held.enter_context(socket.create_connection(tuple(metrics_address.split(":"))))
    keep("pipeline", lambda channel: list(pipeline(channel, request(images[:1000], "fashion"), 20)), 4)
    keep("stalled upload", stall, 3, 1)
    keep("250 megapixels", calling(request([palette_picture(15_800)], "fashion"), 1), 8, 1)
    keep("64 megapixels", calling(request([palette_picture(8000)] * 8, "fashion"), 1), 8, 1)
    keep("empty images", calling(b"\x1a\x00" * (32 << 20)), 1, 1)
    keep("long names", calling(request(images[:16], "named", k=4096)), 1, 1)
    keep("watch", calling(health_pb2.HealthCheckRequest(service="x" * (32 << 20)), 30, WATCH), 8, 5)
    keep("photo", calling(request([photo], "photos")), 4)
    keep("100,000 classes", calling(request(noise(500), "classes")), 1, 0.1)
    while True:
        print(sorted(outcomes.items()), flush=True)
        time.sleep(1)


def noise(count: int) -> np.ndarray:
    return np.random.default_rng(count).normal(size=(count, 8)).astype(np.float32)


def build(folder: Path) -> None:
    train = fashion("train")
    Index.build(train.images, train.labels).save(folder / "fashion")
    Index.build(train.images[:4096], train.labels[:4096], names=[f"{n:04096}" for n in range(4096)]).save(
        folder / "named"
    )
    Index.build(noise(100_000), np.arange(100_000)).save(folder / "classes")
    Index.build(load(data_dir() / "grocery", label_from="leaf", limit=200)).save(folder / "photos")


def behave(address: str, images: np.ndarray, duration: float) -> tuple[list[float], int]:
    """The ms of each call, and the number that failed, which are not tried again."""
    times, failures, ends = [], 0, time.monotonic() + duration
    with Client(address, "fashion") as client:
        client._throttle.failed = lambda: False
        for image in cycle(images):
            if time.monotonic() > ends:
                break
            try:
                times.append(seconds(lambda image=image: client.classify(image, K)) * 1e3)
            except NearvoteError:
                failures += 1
            time.sleep(0.002)
    return times, failures


def main() -> None:
    if sys.argv[1:2] == ["crowd"]:
        crowd(*sys.argv[2:])
    images = np.asarray(fashion("test").images)
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        with serving(folder) as server:
            table = Table("Server", "Calls", "Refused", "p50, ms", "p99, ms", "Slowest, ms", "Peak MB")

            def measure(title: str, duration: float) -> float:
                times, failures = behave(server.address, images, duration)
                figures = map(float, np.quantile(times, (0.5, 0.99, 1)))
                table.add(title, len(times), failures, *figures, server.megabytes("VmHWM"))
                return float(np.quantile(times, 0.99))

            idle = measure("Idle", IDLE_SECONDS)
            with process(__spec__.name, "crowd", server.address, server.addresses["metrics_address"]) as others:
                others.stdout.readline()
                crowded = measure("Crowded", CROWDED_SECONDS)
                others.terminate()
                print(f"\np99 rose {crowded / idle:.1f} times, and the target is 5. The crowd got:")
                print(others.stdout.readlines()[-1])


if __name__ == "__main__":
    main()
