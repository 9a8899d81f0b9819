import json
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from nearvote.contract import InvalidInputError, UnavailableError
from nearvote.server import running
from nearvote.server.http import connections
from nearvote.server.http.routes import ROUTES
from tests.evaluation.browser import chromium
from tests.server.http.support import CLASSIFY, PICTURE, call, connected, head, is_closed, receive, tensor
from tests.server.support import Gate, metric, noise, serving, small_index, wait_for

ADD = "/v1/indexes/small/references?labels=0"
FORBIDDEN = (403, "PERMISSION_DENIED")


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<body>")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    """The port of a web site."""
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def server(site):
    origins = (f"HTTP://Shop.test:{site}/", "https://knn.test:443")
    with running({"small": small_index()}, http_port=0, metrics_port=0, writable=True, allow_origin=origins) as server:
        yield server


def count(server):
    return call(server, "GET", "/v1/indexes/small").json["count"]


def statuses(server, access, **headers):
    routes = [route for route in ROUTES if route.access == access]
    return {call(server, route.method, route.path.format(name="small"), **headers).status for route in routes}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.test"},
        {"origin": "null"},
        {"origin": "http://localhost:1", "host": "localhost:2"},
        {"origin": "https://localhost:2", "host": "localhost:2"},
        {"origin": "http://knn.test"},
        {"origin": "https://knn.test.other.test"},
        {"host": "other.test:80"},
        {"host": "other.test:80", "origin": "http://other.test"},
        {"host": "127.0.0.1.other.test"},
        {"host": "localhost.other.test", "x_forwarded_host": "localhost"},
        {"sec_fetch_site": "same-site", "sec_fetch_dest": "script"},
    ],
    ids=str,
)
def test_no_route_serves_a_foreign_page(server, headers):
    for access in ("open", "read", "write"):
        assert statuses(server, access, **headers) == {403}
    preflight = call(server, "OPTIONS", CLASSIFY, **headers)
    assert preflight.refusal == FORBIDDEN
    assert "access-control-allow-origin" not in preflight.headers


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "LOCALHOST:8", "origin": "http://localhost:8"},
        {"host": "[::1]:8", "origin": "http://[::1]:8"},
        {"host": "knn.test", "origin": "https://knn.test"},
        {"host": "knn.test:8080"},
        {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"},
    ],
    ids=str,
)
def test_the_servers_own_pages_and_names_are_served(server, headers):
    assert call(server, "POST", CLASSIFY, PICTURE, **headers).status == 200


@pytest.mark.parametrize("origin", ["*", "null", "shop.test", "https://*.shop.test", "https://shop.test/app", ""])
def test_an_origin_must_be_named_exactly(origin):
    with pytest.raises(InvalidInputError, match="--allow-origin takes"):
        running({"small": small_index()}, http_port=0, allow_origin=(origin,)).__enter__()


# Each way in which a page can make a browser send something. It gives what the page could read.
ATTEMPTS = """(async (api, body) => {
    const read = (path, init) => fetch(api + path, init).then(reply => reply.status, () => "blocked");
    const add = "/v1/indexes/small/references?labels=1";
    const seen = [
        await read("/v1/indexes"),
        await read("/v1/indexes/small/classify", {method: "POST", body}),
        await read("/v1/indexes/small/classify?k=0", {method: "POST", body}),
        await read(add, {method: "POST", body, headers: {"Idempotency-Key": `${Math.random()}`}}),
        await read("/v1/indexes/small/defaults?k=5", {method: "PATCH"}),
    ];
    await read(add, {method: "POST", body, mode: "no-cors"});

    const file = new DataTransfer();
    file.items.add(new File([new Uint8Array(%s)], `${Math.random()}.png`));
    document.body.innerHTML = `<iframe name=reply></iframe>
        <form method=post enctype=multipart/form-data target=reply action="${api + add}"><input type=file name=images>`;
    document.querySelector("input").files = file.files;
    await new Promise(done => { document.querySelector("iframe").onload = done; document.forms[0].submit(); });
    return seen;
})(%s, %s)"""


def test_in_chromium_only_the_named_origin_and_the_servers_own_can_read_or_write(server, site, tmp_path):
    port = server.http_address.split(":")[1]
    with chromium(tmp_path, loopback_names=["localhost", "shop.test", "other.test"]) as tab:

        def attempt(page, api):
            """What the page saw, the references that it added, and the refusals that the server made."""
            tab.open(page, 800)
            before = count(server), metric(server, "nearvote_errors_total", reason="PERMISSION_DENIED")
            seen = tab.evaluate(ATTEMPTS % (list(PICTURE), json.dumps(api), json.dumps(json.dumps(tensor(noise(1))))))
            refusals = metric(server, "nearvote_errors_total", reason="PERMISSION_DENIED") - before[1]
            return seen, count(server) - before[0], refusals >= 7

        api, served = f"http://localhost:{port}", ([200, 200, 400, 200, 200], 3, False)
        assert attempt(f"http://shop.test:{site}/", api) == served
        assert attempt(f"{api}/health", "") == served
        assert attempt(f"http://other.test:{site}/", api) == (["blocked"] * 5, 0, True)
        assert attempt(f"http://localhost:{site}/", api) == (["blocked"] * 5, 0, True)
        # Once its name points at the server, a page's calls are to its own origin.
        assert attempt(f"http://other.test:{port}/", "") == ([403] * 5, 0, True)


def test_writes_are_off_by_default():
    with running({"small": small_index()}, http_port=0) as server:
        assert statuses(server, "write") == {403}
        assert "--writable" in call(server, "POST", ADD, PICTURE).message


def test_each_token_opens_its_own_routes():
    with running({"small": small_index()}, http_port=0, token="r", writable=True, write_token="w") as server:
        assert statuses(server, "open") == {200}
        for headers in ({}, {"authorization": "Bearer x"}, {"authorization": "r"}, {"authorization": b"Bearer \xff"}):
            assert statuses(server, "read", **headers) | statuses(server, "write", **headers) == {401}
        assert statuses(server, "write", authorization="Bearer r") == {403}
        for token, may_write in (("r", False), ("w", True)):
            assert call(server, "GET", "/v1/indexes", authorization=f"bearer {token}").json["writable"] == may_write
        assert call(server, "POST", ADD, PICTURE, authorization="Bearer w").json["count"] == 301
        with connected(server) as sock:  # as a proxy would, for one person after another
            for token, status in (("w", 200), ("r", 403), ("x", 401), ("w", 200)):
                sock.sendall(head("/v1/indexes/small/defaults?k=2", "PATCH", authorization=f"Bearer {token}"))
                assert receive(sock).status == status
        with connected(server, head(content_length=1000)) as sock:  # the body is not waited for
            reply = receive(sock)
            assert (*reply.refusal, reply.headers["www-authenticate"]) == (401, "UNAUTHENTICATED", "Bearer")


def test_tls_with_client_certificates_and_handshakes_that_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 4)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    files = {"tls_cert": tmp_path / "own", "tls_key": tmp_path / "own", "tls_client_ca": tmp_path / "ca"}

    def identity(issuer):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(context)
        if issuer:
            issuer.issue_cert("caller").configure_cert(context)
        return context

    with running({"small": small_index()}, http_port=0, **files) as server, ExitStack() as stack:
        for tls in (None, identity(None), identity(trustme.CA())):
            with pytest.raises((ConnectionError, ssl.SSLError)):
                call(server, "GET", "/v1/indexes", tls=tls)
        stalled = [stack.enter_context(connected(server)) for _ in range(10)]
        own = {"host": "any.test", "origin": "https://any.test"}
        assert len(call(server, "POST", CLASSIFY, tensor(noise(3000)), tls=identity(authority), **own).labels) == 3000
        assert all(map(is_closed, stalled[:7]))


def test_a_port_in_use_is_an_error(server):
    with pytest.raises(UnavailableError, match="in use"):
        running({"small": small_index()}, http_port=int(server.http_address.split(":")[1])).__enter__()


def test_a_stopping_server_finishes_what_it_admitted_and_refuses_the_rest(monkeypatch):
    gate, body = Gate(monkeypatch), json.dumps(tensor(noise(1))).encode()
    with ExitStack() as stack:
        server = stack.enter_context(running({"small": small_index()}, http_port=0))
        with connected(server, head(content_length=len(body)) + body) as admitted, connected(server) as idle:
            wait_for(lambda: gate.batches)
            stopping = threading.Thread(target=stack.close)
            stopping.start()
            wait_for(lambda: call(server, "GET", "/health").status == 503)
            assert call(server, "GET", "/health/liveness").status == 200
            assert call(server, "POST", CLASSIFY, PICTURE).refusal == (503, "UNAVAILABLE")
            gate.open()
            assert receive(admitted).status == 200
            stopping.join()
            assert is_closed(idle)


def test_workers_share_the_port_and_exit_quietly(tmp_path):
    small_index().save(tmp_path / "small")
    with serving(tmp_path / "small", "--port", 0, "--http-port", 0, "--workers", 2) as process:
        assert {call(process, "POST", f"{CLASSIFY}?k=1", PICTURE).labels[0] for _ in range(20)} == {0}
        with connected(process):
            process.terminate()
            assert process.wait(30) == 0
    assert {json.loads(line)["level"] for line in process.lines} == {"info"}
