"""What the tests of the server and of the clients share."""

import io
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import grpc
import numpy as np
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from nearvote.index import Index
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


class GatedIndex(Index):
    """A real index whose votes can be held up, and which notes the size of each batch."""

    @classmethod
    def create(cls, holds=lambda queries: True):
        shared = {"batches": [], "holds": staticmethod(holds), "gate": threading.Event()}  # the server takes a copy
        return type("Gated", (cls,), shared).build(REFERENCES, LABELS)

    def classify(self, queries, k=None, **options):
        self.batches.append(len(queries) if np.ndim(queries) != 2 else 1)
        assert not self.holds(queries) or self.gate.wait(30)
        return super().classify(queries, k, **options)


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
        elif isinstance(theirs, np.ndarray):
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
            assert ours.dtype == theirs.dtype or ours.dtype.kind == "U", name
            assert np.array_equal(ours, theirs), name
        else:
            assert ours == theirs, name
