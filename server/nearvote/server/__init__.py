"""The gRPC service.

One event loop owns all state, so nothing here takes a lock. A call passes `security`, and `service` turns its message
into a job (`jobs`) for an index in the `catalog`. The `scheduler` admits or refuses the job, and merges small jobs or
slices large ones into batches for the engine. `lifecycle` starts, watches and stops the whole.
"""

from nearvote.server.lifecycle import Server, running, serve
from nearvote.server.logs import log_as_json
from nearvote.server.options import ServerOptions

__all__ = ["Server", "ServerOptions", "log_as_json", "running", "serve"]
