"""What a second worker adds: `python -m benchmarks.service_workers`.

The load generator is one thread that sends ready-made messages on eight connections, and only counts the replies. Each
call is one Fashion-MNIST image, either among 16 on a Multiplex stream or as a gRPC call of its own.
"""

import asyncio
import statistics
import time
from contextlib import ExitStack
from itertools import cycle

import grpc
import uvloop

from benchmarks.harness import Table
from benchmarks.service import K, fashion, served
from nearvote.contract import wire
from nearvote.index import Index
from nearvote.v1 import classifier_pb2 as pb

CONNECTIONS, TOGETHER = 8, 16
ROUNDS, ROUND_SECONDS = 5, 1.5


async def load(address: str, requests: list[bytes], is_multiplexed: bool) -> tuple[float, float]:
    """The calls a second, and the cores that this process took meanwhile."""
    calls = [wire.encode_call(0, "classify", request) for request in requests]
    bundles = cycle(b"".join(calls[at : at + TOGETHER]) for at in range(0, len(calls), TOGETHER))
    singles = cycle(requests)

    async def connection() -> int:
        answered = 0
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            if not is_multiplexed:
                method = channel.unary_unary(f"/{wire.SERVICE}/Classify")
                while time.perf_counter() < start + ROUND_SECONDS:
                    answered += bool(await method(next(singles)))
                return answered
            stream = channel.stream_stream(f"/{wire.SERVICE}/Multiplex", None, pb.Replies.FromString)()
            while time.perf_counter() < start + ROUND_SECONDS:
                await stream.write(next(bundles))
                wanted = answered + TOGETHER
                while answered < wanted:
                    replies = (await stream.read()).replies
                    assert replies[0].HasField("classify")
                    answered += len(replies)
            await stream.done_writing()
            await stream.code()
            return answered

    start, used = time.perf_counter(), time.process_time()
    answered = sum(await asyncio.gather(*(connection() for _ in range(CONNECTIONS))))
    seconds = time.perf_counter() - start
    return answered / seconds, (time.process_time() - used) / seconds


async def compare(addresses: list[str], requests: list[bytes]) -> None:
    table = Table("Calls", "One worker, a second", "Two", "Ratio", "The generator's cores, with two")
    for title, is_multiplexed in (("Multiplexed", True), ("Each its own", False)):
        rounds = [[await load(address, requests, is_multiplexed) for address in addresses] for _ in range(ROUNDS)]
        one, two = (statistics.median(taken[side][0] for taken in rounds) for side in (0, 1))
        table.add(title, one, two, two / one, statistics.median(taken[1][1] for taken in rounds))


def main() -> None:
    train, requests = fashion("train"), []
    for image in fashion("test").images:
        wire.encode_tensor(image, (request := pb.ClassifyRequest(options={"k": K})).tensor)
        requests.append(request.SerializeToString())
    index = Index.build(train.images, train.labels)
    with ExitStack() as stack:
        servers = [stack.enter_context(served(index, "--workers", workers)) for workers in (1, 2)]
        uvloop.run(compare([server.address for server in servers], requests))


if __name__ == "__main__":
    main()
