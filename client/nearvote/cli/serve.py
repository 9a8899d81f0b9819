"""`nearvote serve`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from nearvote.cli.groups import Group
from nearvote.cli.options import read_token

_PREFIX = "NEARVOTE_SERVE_"  # not NEARVOTE_: Kubernetes sets NEARVOTE_PORT for a Service named nearvote
_INDEXES_HELP = "Index folders, or folders that hold such. NAME defaults to the folder's."


def _option(name: str, metavar: str | None, help: str) -> Any:
    """An option that a variable can give too."""
    return Option(f"--{name}", envvar=_PREFIX + name.upper().replace("-", "_"), metavar=metavar, help=help)


@dataclass
class Serving(Group):
    """The fields of `ServerOptions`, but for the tokens."""

    host: Annotated[str | None, _option("host", "HOST", "The address to listen on.  [default: 127.0.0.1]")] = None
    port: Annotated[int | None, _option("port", "PORT", "0 takes any free port.  [default: 50051]")] = None
    http_port: Annotated[int | None, _option("http-port", "PORT", "Also serve HTTP and JSON here.")] = None
    health_port: Annotated[
        int | None, _option("health-port", "PORT", "Also answer health checks here, without TLS.")
    ] = None
    metrics_port: Annotated[int | None, _option("metrics-port", "PORT", "Serve Prometheus metrics here.")] = None
    workers: Annotated[int | None, _option("workers", "N", "Processes that share the ports.  [default: 1]")] = None
    threads: Annotated[int | None, _option("threads", "N", "Threads to use.  [default: all usable CPUs]")] = None
    mmap: Annotated[bool, _option("mmap", None, "Map the indexes' files instead of reading them into memory.")] = False
    ray: Annotated[str | None, _option("ray", "ADDRESS", "Hold the shards on Ray; `local` starts one here.")] = None
    replicas: Annotated[int | None, _option("replicas", "N", "Copies of each shard on Ray.  [default: 1]")] = None
    tls_cert: Annotated[Path | None, _option("tls-cert", "FILE", "The server's certificate chain, in PEM.")] = None
    tls_key: Annotated[Path | None, _option("tls-key", "FILE", "That certificate's private key.")] = None
    tls_client_ca: Annotated[
        Path | None, _option("tls-client-ca", "FILE", "Require certificates from this authority.")
    ] = None
    insecure: Annotated[bool, _option("insecure", None, "Listen beyond loopback without TLS and credentials.")] = False
    writable: Annotated[bool, _option("writable", None, "Take add, remove, relabel, rename and set.")] = False
    queue_calls: Annotated[int | None, _option("queue-calls", "N", "Requests to hold at most.  [default: 512]")] = None
    queue_megabytes: Annotated[int | None, _option("queue-megabytes", "N", "Their size at most.  [default: 256]")] = (
        None
    )
    max_megapixels: Annotated[
        float | None, _option("max-megapixels", "N", "Refuse a larger picture.  [default: 65]")
    ] = None
    upload_seconds: Annotated[
        float | None, _option("upload-seconds", "S", "Wait this long for a request to arrive.  [default: 60]")
    ] = None
    connection_seconds: Annotated[
        float | None, _option("connection-seconds", "S", "Have clients reconnect this often.  [default: 300]")
    ] = None
    reload_seconds: Annotated[
        float | None, _option("reload-seconds", "S", "Look for changes this often.  [default: 1]")
    ] = None
    drain_seconds: Annotated[
        float | None, _option("drain-seconds", "S", "On SIGTERM, wait this long for calls.  [default: 20]")
    ] = None


def serve(
    indexes: Annotated[
        list[str],
        Argument(metavar="[NAME=]DIR...", envvar=_PREFIX + "INDEXES", help=_INDEXES_HELP),
    ],
    serving: Serving,
    token_file: Annotated[
        Path | None, _option("token-file", "FILE", f"Require this bearer token.  [default: ${_PREFIX}TOKEN]")
    ] = None,
    write_token_file: Annotated[
        Path | None,
        _option("write-token-file", "FILE", f"Require this one for writes.  [default: ${_PREFIX}WRITE_TOKEN]"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _option("allow-origin", "URL", "Let web pages from here call over HTTP. May be repeated.")
    ] = None,
) -> None:
    """Serve indexes, and pick up their changes."""
    folders = _by_name(indexes)
    token = read_token(token_file, os.environ.get(_PREFIX + "TOKEN"))
    write_token = read_token(write_token_file, os.environ.get(_PREFIX + "WRITE_TOKEN"))

    from nearvote import server

    options = server.ServerOptions(
        token=token, write_token=write_token, allow_origin=tuple(allow_origin or ()), **serving.given()
    )
    server.log_as_json()
    server.serve(folders, options, lambda up: print(f"Serving {', '.join(up.indexes)} on {up.address}", flush=True))


def _by_name(arguments: list[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for argument in arguments:
        name, is_named, folder = argument.partition("=")
        if not is_named or Path(argument).is_dir():
            # Links are not followed: `current` keeps its name when it comes to point elsewhere.
            name, folder = Path(os.path.normpath(Path(argument).absolute())).name, argument
        if name in folders:
            raise BadParameter(f"two indexes are named {name!r}. Tell them apart with NAME=DIR.")
        folders[name] = Path(folder)
    return folders
