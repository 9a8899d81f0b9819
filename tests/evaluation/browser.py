"""Headless Chromium, driven over its DevTools pipe. It opens no port, and resolves only the names that it is given."""

import base64
import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_FLAGS = [
    "--headless",
    "--no-sandbox",  # which can't start as root, as in CI
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
]


@contextmanager
def chromium(profile, loopback_names=()):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("Chromium is not installed")
    rules = "".join(f"MAP {name} 127.0.0.1, " for name in loopback_names) + "MAP * ~NOTFOUND"
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *_FLAGS]
    command.append(f"--host-resolver-rules={rules}")
    with subprocess.Popen(
        [*command, f"--user-data-dir={profile}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield Tab(process)  # it exits once its pipe is closed


class Tab:
    def __init__(self, process):
        self._process, self._ids, self._session = process, itertools.count(1), {}
        self._unread, self._events = b"", []
        target = self._send("Target.createTarget", url="about:blank")["targetId"]
        self._session = self._send("Target.attachToTarget", targetId=target, flatten=True)
        self._send("Page.enable")
        self._send("Network.enable")
        # The page's own policy would hide a script or a load that should not be there at all.
        self._send("Page.setBypassCSP", enabled=True)

    def open(self, page, width):
        """Load a file or a URL at this width, and return the addresses of whatever else it asked for."""
        address = page if isinstance(page, str) else page.as_uri()
        self._send("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self._events.clear()
        self._send("Page.navigate", url=address)
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        urls = [e["params"]["request"]["url"] for e in self._events if e["method"] == "Network.requestWillBeSent"]
        return [url for url in urls if url != address and not url.startswith("data:")]

    def evaluate(self, expression):
        reply = self._send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        return reply["result"].get("value")

    def screenshot(self, top=0, height=None):
        width, whole = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": top, "width": width, "height": height or whole - top, "scale": 1}
        return base64.b64decode(self._send("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])

    def _send(self, method, **params):
        number = next(self._ids)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != number:
            pass
        assert "result" in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1(1 << 20)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message
