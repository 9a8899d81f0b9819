"""The service.

One event loop owns all state, so nothing here takes a lock. A transport (`grpc`, `http`) turns what arrives into
`calls` for the one `service`, which checks the caller (`security`) and gives each call its `room` in memory. A read
becomes a job (`jobs`) on a version of an index in the `catalog`, and the `scheduler` moves it through `lanes`, where
small jobs are merged and large ones sliced. A write goes to `writing`. `lifecycle` starts, watches and stops one
process, and `workers` several.
"""

from nearvote.server.lifecycle import Server, running
from nearvote.server.logs import log_as_json
from nearvote.server.options import ServerOptions
from nearvote.server.workers import serve

__all__ = ["Server", "ServerOptions", "log_as_json", "running", "serve"]
