"""Servers for the benchmarks. Each is a process of its own on loopback, and shares the cores with its callers."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


@contextmanager
def process(*arguments: object) -> Iterator[subprocess.Popen[str]]:
    """Run a Python module until the block ends."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.terminate()


class Served:
    """A `nearvote serve` that is ready."""

    def __init__(self, child: subprocess.Popen[str]) -> None:
        self.process, self.log = child, []
        for line in child.stderr:
            self.log.append(line)
            if '"event": "ready"' in line:
                self.addresses = json.loads(line)
                self.address = self.addresses["address"]
                self.reader = threading.Thread(target=self.log.extend, args=[child.stderr])
                self.reader.start()
                return
        raise RuntimeError("The server did not start:\n" + "".join(self.log))

    def metric(self, name: str) -> float:
        """The sum of a metric's samples."""
        with build_opener(ProxyHandler({})).open(f"http://{self.addresses['metrics_address']}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def megabytes(self, which: str = "VmRSS") -> float:
        """Its resident memory or, with `VmHWM`, the most that it has had."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(which)) * 1024 / 1e6


@contextmanager
def serving(*arguments: object, port: int = 0) -> Iterator[Served]:
    """Run `nearvote serve` with these arguments."""
    with process("nearvote.cli", "serve", *arguments, "--port", port, "--metrics-port", 0) as child:
        server = Served(child)
        try:
            yield server
        finally:
            child.terminate()
            server.reader.join()
