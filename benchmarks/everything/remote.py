"""The jobs through gRPC. A peer is the library's steps, and calls that carry the same bytes to an idle server."""

from functools import partial

from benchmarks import servers, service
from benchmarks.everything import library
from benchmarks.everything.bench import SIZES, Bench, Job, Race
from benchmarks.everything.rivals import SINGLES, Step, start
from nearvote.client import Client
from nearvote.evaluation import evaluate


def _serve(bench: Bench) -> Client:
    server = bench.stack.enter_context(servers.process("nearvote.cli", "serve", str(bench.stored()), "--port", "0"))
    return bench.stack.enter_context(Client(server.stdout.readline().split()[-1]))


def _client(bench: Bench) -> Client:
    return library.checked(bench.made("client", partial(_serve, bench)), bench)


def _empty_calls(bench: Bench, payloads: list[bytes]) -> Step:
    method = bench.made("empty server", partial(service.plain_call, bench.stack, "threads"))
    method(b"")
    return Step("empty gRPC", lambda: list(map(method, payloads)))


def _batch_floor(bench: Bench) -> list[Step]:
    return [_empty_calls(bench, [bench.test.images.tobytes()]), bench.rivals.search()]


def _singles_floor(bench: Bench) -> list[Step]:
    return [_empty_calls(bench, [image.tobytes() for image in bench.test.images[:SINGLES]]), bench.rivals.singles()]


def serve(bench: Bench) -> Race:
    """Until the server says that it is healthy."""
    bench.stored()
    return Race(partial(bench.keeping, "client", partial(_serve, bench)), [start("faiss", "grpc"), bench.rivals.open()])


def search(bench: Bench) -> Race:
    return Race(partial(_client(bench).search, bench.test.images), _batch_floor(bench))


def classify(bench: Bench) -> Race:
    return Race(partial(_client(bench).classify, bench.test.images), [*_batch_floor(bench), bench.rivals.vote()])


def classify_singly(bench: Bench) -> Race:
    return Race(partial(library.singly, _client(bench), bench), _singles_floor(bench))


def classify_stream(bench: Bench) -> Race:
    client = _client(bench)
    return Race(lambda: list(client.classify_stream(bench.test.images[:SINGLES])), _singles_floor(bench))


def info(bench: Bench) -> Race:
    return Race(_client(bench).info, [_empty_calls(bench, [b""])])


def evaluation(bench: Bench) -> Race:
    calls = _singles_floor(bench)[0]._replace(scale=len(bench.test) / SINGLES)
    floor = [calls, *library.evaluation_floor(bench)]
    return Race(partial(evaluate, {"served": _client(bench)}, bench.test), floor)


JOBS = [
    Job("serve", serve, SIZES),
    Job("search", search),
    Job("classify", classify),
    Job("classify singly", classify_singly),
    Job("classify stream", classify_stream),
    Job("info", info, ["usual", "1000-classes"]),
    Job("evaluate", evaluation, SIZES),
]
