import asyncio
import inspect

import numpy as np
import pytest

from nearvote.client import AsyncClient, Client
from nearvote.index import Index
from nearvote.server import running
from tests.server.support import LABELS, REFERENCES, encoded, noise


@pytest.fixture(scope="session")
def indexes():
    words = np.array(["007", "猫", "<b>", "", "a longer label"])[LABELS % 5]
    return {
        "grey": Index.build(REFERENCES, LABELS - 3),
        "colour": Index.build(noise(300, (12, 10, 3)), words, names=[f"é/{n}.png" for n in range(300)], metric="l1"),
        "deep": Index.build([encoded(image * np.uint16(250)) for image in REFERENCES], LABELS),
        "vectors": Index.build(np.random.default_rng(1).normal(size=(300, 6)), LABELS, metric="cosine", reject=0.3),
        "shrunk": Index.build(noise(300, (16, 16, 3)), LABELS, size=8, grayscale=True, kind="ivf", k=3),
    }


@pytest.fixture(scope="session")
def server(indexes):
    with running(indexes, metrics_port=0) as server:
        yield server


class Awaiting:
    """Calls an `AsyncClient` as if it were a `Client`, so that one test covers both."""

    def __init__(self, runner, *arguments, **options):
        async def create():
            return AsyncClient(*arguments, **options)

        self.runner, self.client = runner, runner.run(create())

    def __getattr__(self, name):
        def call(*arguments, **options):
            pending = getattr(self.client, name)(*arguments, **options)
            return self.each(pending) if inspect.isasyncgen(pending) else self.runner.run(pending)

        return call

    def each(self, results):
        async def following():
            return await anext(results, None)

        while result := self.runner.run(following()):
            yield result


@pytest.fixture(params=["blocking", "asynchronous"])
def connect(request):
    """Makes clients of one kind, and closes them."""
    clients = []
    with asyncio.Runner() as runner:

        def connect(*arguments, **options):
            blocks = request.param == "blocking"
            clients.append(Client(*arguments, **options) if blocks else Awaiting(runner, *arguments, **options))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()
