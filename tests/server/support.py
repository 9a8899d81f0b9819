"""What the tests of the server and of the clients share."""

import io
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import grpc
import numpy as np
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from nearvote.index import Index
from nearvote.server.served import Version
from nearvote.v1 import classifier_pb2 as pb


def noise(count, shape=(8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


REFERENCES = noise(300)
LABELS = np.arange(300) % 7


def small_index(shift=0):
    return Index.build(REFERENCES, LABELS + shift)


def tensor(array):
    return pb.Tensor(data=array.tobytes(), shape=array.shape, type=f"DATA_TYPE_{array.dtype.name.upper()}")


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, form, **options)
    return file.getvalue()


def refusal(call, *arguments, **options):
    """The code, the reason and the text that a call fails with, as gRPC's own library reads them."""
    try:
        reply = call(*arguments, timeout=options.pop("timeout", 20), **options)
        if isinstance(reply, grpc.Call):
            list(reply)
    except grpc.RpcError as error:
        status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
        if status:
            assert status.details[0].Unpack(info)
            assert info.domain == "nearvote"
        return error.code().name, info.reason, error.details()
    return "OK", "", ""


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def metric(server, name, **labels):
    with build_opener(ProxyHandler({})).open(f"http://{server.metrics_address}/metrics") as page:
        samples = [
            sample for family in text_string_to_metric_families(page.read().decode()) for sample in family.samples
        ]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class Gate:
    """Holds up a stage of the engine, and notes each batch's size and thread. Indexes and lanes stay the real ones."""

    def __init__(self, monkeypatch, holds=lambda queries: True, stage="ask"):
        self.batches, self.threads, self._opened = [], [], threading.Event()
        self.open, work = self._opened.set, getattr(Version, stage)

        def gated(version, queries, *arguments):
            self.batches.append(len(queries))
            self.threads.append(threading.current_thread().name)
            assert not holds(queries) or self._opened.wait(30)
            return work(version, queries, *arguments)

        monkeypatch.setattr(Version, stage, gated)


def connection(address):
    """A channel that shares its connection with no other, and so is a caller of its own."""
    return grpc.insecure_channel(
        address, [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    )


@contextmanager
def stalling(address, after_bytes, replies=False):
    """The address of a relay for one connection, which passes only so much of the requests, or of the replies."""
    host, port = address.split(":")

    def pump(source, sink, left):
        with suppress(OSError):
            while left > 0 and (data := source.recv(min(left, 1 << 16))):
                sink.sendall(data)
                left -= len(data)

    def relay():
        with suppress(OSError):
            ends.extend([near := listener.accept()[0], far := socket.create_connection((host, int(port)))])
            limited, free = ((far, near), (near, far)) if replies else ((near, far), (far, near))
            threading.Thread(target=pump, args=(*free, 1 << 40), daemon=True).start()
            pump(*limited, after_bytes)

    ends = [listener := socket.create_server(("127.0.0.1", 0))]
    threading.Thread(target=relay, daemon=True).start()
    try:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
    finally:
        for end in ends:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def request(queries, index="", **options):
    if isinstance(queries, list):
        return pb.ClassifyRequest(index=index, images=queries, options=options)
    return pb.ClassifyRequest(index=index, tensor=tensor(queries), options=options)


def png_header(side):
    """A picture that claims this size, and has no pixels."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 3, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"PLTE", bytes(6)) + chunk(b"IDAT", b"")


class Process(subprocess.Popen):
    """`nearvote serve`, with its log parsed as it comes."""

    def __init__(self, *arguments, **variables):
        command = [sys.executable, "-m", "nearvote.cli", "serve", *map(str, arguments)]
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | variables)
        self.lines = []
        self.reader = threading.Thread(target=lambda: [self.lines.append(line) for line in self.stderr])
        self.reader.start()

    def events(self, name):
        return [entry for entry in map(json.loads, list(self.lines)) if entry.get("event") == name]


@contextmanager
def serving(*arguments, **variables):
    with Process(*arguments, **variables) as process:
        try:
            announced = process.stdout.readline()
            assert announced, process.lines
            wait_for(lambda: process.events("ready"))
            vars(process).update({key: value for key, value in process.events("ready")[0].items() if "address" in key})
            assert announced.split()[-1] == process.address
            yield process
        finally:
            process.kill()
            process.reader.join()


def assert_same(got, expected):
    """Two `Votes` or two `Neighbors` agree in every field, to the bit."""
    assert type(got) is type(expected)
    if hasattr(expected, "top"):
        assert all(map(np.array_equal, got.top(3), expected.top(3)))
    of_votes = ("labels", "probabilities", "confidence", "classes", "known", "neighbors")
    for name in getattr(expected, "__slots__", of_votes):
        ours, theirs = getattr(got, name), getattr(expected, name)
        if name == "neighbors":
            assert_same(ours, theirs)
        elif name == "attributes":
            assert [(key, values.tolist()) for key, values in ours.items()] == [
                (key, values.tolist()) for key, values in theirs.items()
            ]
        elif isinstance(theirs, np.ndarray):
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
            assert ours.dtype == theirs.dtype or ours.dtype.kind == "U", name
            assert np.array_equal(ours, theirs), name
        else:
            assert ours == theirs, name
