"""The gRPC transport.

`handlers` has the methods, of which the streams are in `pipelines` and `multiplexing`. Each message is read through
`uploads`, counted by `census`, and turned into a call by `messages`.
"""

from nearvote.server.grpc.health import Health
from nearvote.server.grpc.listening import listen, listen_for_health, warm

__all__ = ["Health", "listen", "listen_for_health", "warm"]
