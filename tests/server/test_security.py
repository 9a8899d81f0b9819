import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from nearvote.client import Client, Tls
from nearvote.contract import InvalidInputError, UnauthenticatedError, UnavailableError
from nearvote.server import ServerOptions, running
from nearvote.v1 import classifier_pb2 as pb
from tests.server.support import REFERENCES, health, refusal, serving, small_index, tensor

TOKEN = "k9-Secret_token"
QUERY = pb.SearchRequest(tensor=tensor(REFERENCES[0]))
CALLS = {
    **{f"/nearvote.v1.Classifier/{name}{form}": QUERY for name in ("Search", "Classify") for form in ("", "Stream")},
    "/nearvote.v1.Classifier/Describe": pb.DescribeRequest(),
    "/nearvote.v1.Classifier/Multiplex": pb.Calls(calls=[{"search": QUERY}]),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflection_pb2.ServerReflectionRequest(
        list_services=""
    ),
}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        leaf = issuer.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / name)
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


@pytest.fixture(scope="module")
def guarded(pem, tmp_path_factory):
    """A real process that wants both a client certificate and a token, the token as a Windows editor saves it."""
    folder = tmp_path_factory.mktemp("guarded")
    small_index().save(folder / "index")
    (folder / "token").write_text(f"{TOKEN}\r\n", "utf-8-sig")
    tls = ["--tls-cert", pem / "server", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "ca"]
    with serving(folder / "index", "--port", 0, "--health-port", 0, "--token-file", folder / "token", *tls) as process:
        yield process
    assert "Secret" not in "".join(process.lines)


def identity(pem, name):
    return Tls(pem / "ca", pem / name, pem / f"{name}.key")


def outcomes(channel, header):
    metadata = [("authorization", header)] if header else []
    with channel:
        return {
            refusal(channel.stream_stream(path), iter([request.SerializeToString()]), metadata=metadata)[:2]
            for path, request in CALLS.items()
        }


@pytest.mark.parametrize(
    "header", [None, "Bearer", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}"]
)
def test_every_call_is_refused_without_the_token(guarded, pem, header):
    channel = grpc.secure_channel(guarded.address, identity(pem, "client").credentials())
    assert outcomes(channel, header) == {("UNAUTHENTICATED", "UNAUTHENTICATED")}


@pytest.mark.parametrize("header", [f"Bearer {TOKEN}", f"bearer {TOKEN}"])
def test_every_call_is_answered_with_both_credentials(guarded, pem, header):
    channel = grpc.secure_channel(guarded.address, identity(pem, "client").credentials())
    assert outcomes(channel, header) == {("OK", "")}


def test_every_call_is_refused_without_the_certificate(guarded, pem):
    channels = [
        grpc.secure_channel(guarded.address, tls.credentials()) for tls in (Tls(pem / "ca"), identity(pem, "stranger"))
    ]
    for channel in [*channels, grpc.insecure_channel(guarded.address)]:
        assert outcomes(channel, f"Bearer {TOKEN}") == {("UNAVAILABLE", "")}


def test_health_needs_no_token_and_its_own_port_offers_nothing_else(guarded, pem):
    with grpc.secure_channel(guarded.address, identity(pem, "client").credentials()) as channel:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=20)
    assert health_pb2.HealthCheckResponse.FromString(reply).status == health_pb2.HealthCheckResponse.SERVING
    assert health(guarded.health_address) == "SERVING"
    assert outcomes(grpc.insecure_channel(guarded.health_address), f"Bearer {TOKEN}") == {("UNIMPLEMENTED", "")}


def test_the_client_with_credentials(guarded, pem):
    with Client(guarded.address, token=TOKEN, tls=identity(pem, "client")) as client:
        assert client.search(REFERENCES, 1).ids.ravel().tolist() == list(range(300))
    with Client(guarded.address, token="wrong", tls=identity(pem, "client")) as client:
        for call in (client.info, lambda: client.classify(REFERENCES[0]), lambda: client.search(REFERENCES)):
            with pytest.raises(UnauthenticatedError):
                call()


def test_tls_alone_and_a_client_that_does_not_trust_it(pem):
    with running({"a": small_index()}, tls_cert=pem / "server", tls_key=pem / "server.key") as server:
        with Client(server.address, tls=Tls(pem / "ca")) as client:
            assert client.info().count == 300
        with Client(server.address, tls=True) as client, pytest.raises(UnavailableError, match="TLS"):
            client.info()


def test_insecure_still_enforces_a_token():
    with running({"a": small_index()}, insecure=True, token=TOKEN) as server:
        assert outcomes(grpc.insecure_channel(server.address), None) == {("UNAUTHENTICATED", "UNAUTHENTICATED")}
        assert outcomes(grpc.insecure_channel(server.address), f"Bearer {TOKEN}") == {("OK", "")}


TLS = {"tls_cert": "cert", "tls_key": "key"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.test"])
def test_beyond_loopback_needs_tls_and_a_credential(host):
    """On the options alone, so that nothing listens."""
    for too_little in ({}, {"token": TOKEN}, TLS):
        with pytest.raises(InvalidInputError, match="--insecure"):
            ServerOptions(host=host, **too_little)
    for enough in ({**TLS, "token": TOKEN}, {**TLS, "tls_client_ca": "ca"}, {"insecure": True}):
        assert TOKEN not in repr(ServerOptions(host=host, **enough))


def test_wrong_credentials_stop_the_start(pem):
    wrong = {
        "both --tls-cert and --tls-key": {"tls_client_ca": pem / "ca"},
        "is not the key of": {"tls_cert": pem / "server", "tls_key": pem / "client.key"},
        "no unencrypted private key": {"tls_cert": pem / "server.key", "tls_key": pem / "server"},
        "No such file": {"tls_cert": pem / "absent", "tls_key": pem / "server.key"},
        "it is empty": {"token": "\n"},
    }
    for cause, options in wrong.items():
        with pytest.raises(InvalidInputError, match=cause), running({"a": small_index()}, **options):
            pass
