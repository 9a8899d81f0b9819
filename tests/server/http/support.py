"""Calls by the standard library's HTTP client, and by hand on a socket."""

import base64
import http.client
import json
import socket
from contextlib import closing, contextmanager
from typing import NamedTuple

from tests.server.support import REFERENCES, encoded

PICTURE = encoded(REFERENCES[0])
CLASSIFY = "/v1/indexes/small/classify"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    json: dict

    @property
    def refusal(self):
        return self.status, self.json["error"]["reason"]

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def labels(self):
        assert self.status == 200, self.json
        return [result["label"] for result in self.json["results"]]


def read(response):
    body = response.read()
    assert not body or response.headers["content-type"] == "application/json"
    return Reply(response.status, response.headers, json.loads(body) if body else None)


def call(server, method, path, body=None, *, tls=None, **headers):
    """A dict goes as JSON, and a list of (name, value) or (name, value, file name) as a form."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    elif isinstance(body, list):
        body, headers["content-type"] = form(body), "multipart/form-data; boundary=cut"
    kind, options = (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    with closing(kind(server.http_address, timeout=60, **options)) as connection:
        connection.request(method, path, body, headers)
        return read(connection.getresponse())


def form(parts):
    lines = []
    for name, value, *file in parts:
        disposition = f'Content-Disposition: form-data; name="{name}"' + "".join(f'; filename="{one}"' for one in file)
        lines += b"--cut", disposition.encode(), b"", value if isinstance(value, bytes) else value.encode()
    return b"\r\n".join([*lines, b"--cut--", b""])


def text(data):
    return base64.b64encode(data).decode()


def tensor(array):
    return {"tensor": {"data": text(array.tobytes()), "shape": array.shape, "type": array.dtype.name}}


def head(path=CLASSIFY, method="POST", **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in {"host": "localhost", **headers}.items()]
    return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode()


@contextmanager
def connected(server, data=b""):
    host, port = server.http_address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as sock:
        sock.sendall(data)
        yield sock


def receive(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return read(response)


def is_closed(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionError:
        return True
