"""Teaching and querying while the server is killed: `python -m benchmarks.endurance`.

Four callers teach and sixteen query for five minutes, and the server gets SIGKILL ten times. A teacher repeats a write
whose outcome it did not learn, under the same request id. Its references have no names, which would hide a repeat.
"""

import socket
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.harness import Table
from benchmarks.servers import serving
from benchmarks.workloads import published
from nearvote.client import Client
from nearvote.contract import DeadlineError, UnavailableError
from nearvote.index import Index

TIMEOUT = 2.0
KEPT = 500  # of its references by each teacher, which then removes one for each that it adds


@dataclass
class Report:
    """What happened."""

    writes: int = 0
    reads: int = 0
    unanswered: int = 0  # calls that ended without the server's answer
    longest: float = 0.0  # of any call, in seconds
    megabytes: list[tuple[float, float]] = field(default_factory=list)  # halfway through each life, and at its end
    faults: list[str] = field(default_factory=list)


def endure(folder: Path, images: np.ndarray, spell_seconds: float, kills: int, teachers: int, askers: int) -> Report:
    """Run the callers against the folder's index, and then compare it with what was acknowledged."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    report, done, counts, first = Report(), threading.Event(), Counter(), len(Index.open(folder))
    is_over = threading.Event()

    def answered(call: Callable, *arguments: object, **options: object):
        """The call's result, however many tries it takes."""
        while not is_over.is_set():
            started = time.monotonic()
            with suppress(UnavailableError, DeadlineError):
                try:
                    return call(*arguments, **options)
                finally:
                    report.longest = max(report.longest, time.monotonic() - started)
            report.unanswered += 1
            time.sleep(0.1)
        raise RuntimeError("The run was broken off.")

    def teach(number: int) -> dict[int, str]:
        held: deque[tuple[int, str]] = deque()
        with Client(f"127.0.0.1:{port}", timeout=TIMEOUT) as client:
            for turn in count():
                if done.is_set():
                    break
                serial, image = f"{number}-{turn}", images[(turn * teachers + number) % len(images)]
                (new,) = answered(client.add, image, number, attributes={"serial": serial}, request_id=serial)
                held.append((int(new), serial))
                if turn % 20 == 0 and answered(client.search, image, 1, where={"serial": serial}).ids.item() != new:
                    report.faults.append(f"{serial} was not seen by the next read")
                if is_full := len(held) > KEPT:
                    answered(client.remove, held.popleft()[0], request_id=f"{serial} out")
                counts["writes", number] += 1 + is_full
        return dict(held)

    def ask(client: Client, number: int) -> None:
        while not done.is_set():
            answered(client.classify, images[counts["reads", number] % len(images)])
            counts["reads", number] += 1

    with ThreadPoolExecutor(teachers + askers) as pool, Client(f"127.0.0.1:{port}", timeout=TIMEOUT) as shared:
        taught = [pool.submit(teach, number) for number in range(teachers)]
        asked = [pool.submit(ask, shared, number) for number in range(askers)]
        try:
            for life in range(kills + 1):
                with serving(folder, "--writable", port=port) as server:
                    sizes = [time.sleep(spell_seconds / 2) or server.megabytes() for _ in range(2)]
                    report.megabytes.append((sizes[0], sizes[1]))
                    if life < kills:
                        server.process.kill()
                    else:
                        done.set()
                        expected = {key: serial for one in taught for key, serial in one.result().items()}
                        for one in asked:
                            one.result()
                report.faults += [line for line in server.log if '"level": "error"' in line]
        finally:
            done.set()
            is_over.set()

    index = Index.open(folder)
    ids = index.ids[first:]
    found = dict(zip(ids.tolist(), index.attributes_of(ids)["serial"].tolist(), strict=True))
    report.faults += [f"{serial} is lost" for key, serial in expected.items() if found.get(key) != serial]
    report.faults += [f"{serial} is doubled, or back" for key, serial in found.items() if key not in expected]
    report.writes, report.reads = (
        sum(n for (kind, _), n in counts.items() if kind == own) for own in ("writes", "reads")
    )
    return report


def main() -> None:
    references, labels, queries = published("fashion")
    with tempfile.TemporaryDirectory() as folder:
        Index.build(references, labels).save(folder)
        report = endure(Path(folder), np.asarray(queries), spell_seconds=300 / 11, kills=10, teachers=4, askers=16)
    table = Table("Life", "Resident MB halfway", "At its end")
    for life, sizes in enumerate(report.megabytes):
        table.add(life + 1, *sizes)
    print(f"\n{report.writes:,} writes and {report.reads:,} reads were answered, and {report.unanswered:,} calls not.")
    print(f"The longest call took {report.longest:.3f} s, with a deadline of {TIMEOUT:g}. Faults: {report.faults}")
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
