"""What the blocking and the asynchronous client share."""

import math
import time
from collections.abc import Callable
from os import PathLike
from typing import Any

import grpc

from nearvote.client.changes import Change
from nearvote.client.channels import Tls, open_channel
from nearvote.client.exchanges import Exchange, Memory
from nearvote.client.retries import Attempts, Outbox, Throttle
from nearvote.contract import Batch, IndexInfo, InvalidInputError, NearvoteError, UnavailableError, wire
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub

_SECONDS_A_CALL = 30.0
_SECONDS_A_QUERY = 0.25  # enough for an encoder on a busy CPU
_LINE_SECONDS = 1.0
_LINE_SHARE = 0.05  # of the deadline: the most that a line may cut a call short by


class BaseClient:
    """A channel to one server, and the index that calls go to."""

    _grpc: Any
    _line_type: Callable[[Callable[[Any], Any]], Any]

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
        self._memory = Memory()
        self._throttle = Throttle()
        self._closed = False
        self._multiplex = self._channel.stream_stream(f"/{wire.SERVICE}/Multiplex", None, pb.Replies.FromString)
        self._line: Any = None
        self._line_ends = self._last_call = -math.inf
        self._has_lines = True

    def _open_line(self) -> Any:
        """The line, if this call follows closely on another."""
        now, line, seconds = time.monotonic(), self._line, self._seconds()
        previous, self._last_call = self._last_call, now
        if line and now < self._line_ends and not (line.is_broken or self._closed):
            return line
        if line and line.is_unknown:
            self._has_lines = False
        life = min(_LINE_SECONDS, _LINE_SHARE * seconds)
        if self._closed or not self._has_lines or now - previous > life:
            self._replace_line(None)
            return None
        line = self._line_type(lambda calls: self._multiplex(calls, timeout=seconds, metadata=self._metadata))
        self._replace_line(line)
        self._line_ends = now + life
        return line

    def _replace_line(self, line: Any) -> None:
        self._line = line

    def _is_answer(self, outcome: object) -> bool:
        """Whether a line's outcome is the call's result."""
        if outcome is None or isinstance(outcome, NearvoteError):
            return False
        self._throttle.succeeded()
        return True

    @staticmethod
    def _pause_after_line(error: NearvoteError | None, attempts: Attempts) -> float:
        """The seconds to wait before making a call apart that its line did not answer, or else the caller's error."""
        if error is None:
            return 0
        if isinstance(error, UnavailableError) and (pause := attempts.pause()):
            return pause
        raise error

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

    def _write_attempts(self, change: Change) -> Attempts:
        return self._attempts(self.timeout or _SECONDS_A_CALL + _SECONDS_A_QUERY * change.rows)

    @staticmethod
    def _check_stream(batches: object) -> None:
        if isinstance(batches, str | bytes | PathLike):
            raise InvalidInputError("A stream takes a list or an iterator of images. For one image, use classify.")

    def _pause(
        self, failure: Any, attempts: Attempts, exchange: Exchange[Any] | Change | None, outbox: Outbox | None = None
    ) -> float:
        """The seconds to wait before trying a failed call again. Raises the caller's error if the failure is final."""
        pause = attempts.pause() if failure.code() == grpc.StatusCode.UNAVAILABLE else None
        if pause is None or (outbox and not outbox.rewind()):
            error = wire.decode_error(failure, self.address)
            raise (exchange.explained(error) if exchange else error) from None
        return pause

    @staticmethod
    def _by_name(description: pb.DescribeResponse) -> dict[str, IndexInfo]:
        return {index.name: wire.decode_info(index) for index in description.indexes}
