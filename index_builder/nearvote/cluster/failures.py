"""Ray's errors as nearvote's."""

import socket
from pathlib import Path
from typing import NoReturn

from ray.exceptions import RayTaskError

from nearvote.contract import NearvoteError, StorageError, UnavailableError


def check_shared(path: Path) -> None:
    """On a node: refuse to go on if a file that the driver has seen is not here."""
    if not path.exists():
        raise StorageError(f"The node {socket.gethostname()} can't see {path}. Use a path that all nodes share.")


def is_loss(error: Exception) -> bool:
    """Whether the actor is gone or not yet back, as opposed to having failed this one call."""
    return not isinstance(error, RayTaskError) or isinstance(error.cause, UnavailableError)


def reraise(error: Exception, what: str) -> NoReturn:
    """Raise the error that remote code raised, if it is nearvote's own, and otherwise say `what` went wrong."""
    cause = getattr(error, "cause", None)
    if isinstance(cause, NearvoteError):
        raise cause from None
    raise UnavailableError(f"{what}: {summary(error)}") from error


def summary(error: Exception) -> str:
    """The cause in one line. Ray's own text is a remote traceback or a page of advice."""
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
