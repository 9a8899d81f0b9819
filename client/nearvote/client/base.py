"""What the blocking and the asynchronous client share."""

import math
from os import PathLike
from typing import Any

import numpy as np

from nearvote.client.channels import Tls, open_channel
from nearvote.client.exchanges import Classes, Exchange, Memory
from nearvote.client.retries import Attempts, Outbox, Throttle
from nearvote.contract import Batch, IndexInfo, InvalidInputError, NearvoteError, wire
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub

_SECONDS_A_CALL = 30.0
_SECONDS_A_QUERY = 0.25  # enough for an encoder on a busy CPU


class BaseClient:
    """A channel to one server, and the index that calls go to."""

    _grpc: Any

    def __init__(
        self,
        address: str,
        index: str | None = None,
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        """Prepare to call the server at `address`, HOST:PORT. Nothing connects until the first call.

        `index` may be left out where the server holds only one. `timeout` is the deadline in seconds of a whole
        call, retries included; by default it is 30, and a quarter more for each query.
        """
        if timeout is not None and not 0 < timeout < math.inf:
            raise InvalidInputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.address, self.index, self.timeout = address, index or "", timeout
        self._metadata = () if token is None else (("authorization", wire.bearer(token)),)
        self._channel = open_channel(self._grpc, address, tls, has_token=token is not None)
        self._stub: Any = ClassifierStub(self._channel)
        self._memory = Memory(Classes("", np.empty(0)))
        self._throttle = Throttle()
        self._closed = False

    def _call(self, method: str, request: Any, seconds: float | None) -> Any:
        """Start a call, whose `request` is an iterator if the method streams."""
        if self._closed:
            raise NearvoteError("The client is closed.")
        return getattr(self._stub, method)(request, timeout=seconds, metadata=self._metadata)

    def _attempts(self, seconds: float | None) -> Attempts:
        return Attempts(self._throttle, seconds)

    def _seconds(self, batch: "Batch | None" = None) -> float:
        count = 0 if batch is None or getattr(batch, "ndim", 1) == 0 else len(batch)
        return self.timeout or _SECONDS_A_CALL + _SECONDS_A_QUERY * count

    @staticmethod
    def _check_stream(batches: object) -> None:
        if isinstance(batches, str | bytes | PathLike):
            raise InvalidInputError("A stream takes a list or an iterator of images. For one image, use classify.")

    def _pause(
        self, failure: Exception, attempts: Attempts, exchange: Exchange[Any] | None, outbox: Outbox | None = None
    ) -> float:
        """The seconds to wait before trying a failed call again. Raises the caller's error if the failure is final."""
        pause = attempts.pause_after(failure)
        if pause is None or (outbox and not outbox.rewind()):
            error = wire.decode_error(failure, self.address)
            raise (exchange.explained(error) if exchange else error) from None
        return pause

    @staticmethod
    def _by_name(description: pb.DescribeResponse) -> dict[str, IndexInfo]:
        return {index.name: wire.decode_info(index) for index in description.indexes}
