"""The decorators that compile kernels with numba, and keep the machine code on disk where they can."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from nearvote.runtime.threads import free_at_fork

Function = TypeVar("Function", bound=Callable[..., Any])

whole = cast(Callable[[Any], int], np.int64)
"""An int64 in a kernel. numba compiles a callee anew for each literal, or other width, that it is passed."""

_INNER = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_log = logging.getLogger("nearvote")
_kernels: set[object] = set()


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It runs on one thread, without the GIL, in strict IEEE arithmetic."""
    # numba names its cache after the function and watches only that one file. The digest makes an edit
    # to a callee elsewhere in the folder, or to the vector type, compile anew too.
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parent)
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # no writable cache folder: compile in every process
        compiled._cache = _Cache(function)
    _kernels.add(compiled)
    return cast(Function, compiled)


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call. It may not allocate, and in return counts no references."""
    return cast(Function, numba.njit(function, forceinline=False, **_INNER))  # or it would follow its caller


def inlined(function: Function) -> Function:
    """A `subroutine` that is always merged into its callers, for the bodies of hot loops."""
    return cast(Function, numba.njit(function, forceinline=True, **_INNER))


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(
        path.read_bytes() for path in [*sorted(folder.glob("*.py")), Path(__file__).with_name("simd.py")]
    )
    return hashlib.sha256(sources).hexdigest()[:12]


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache whose faults cost a compilation, and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own method first imports the whole compiler, which is half of a short command's time.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            self._forget()  # or saving would stumble over the same file
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # a full disk, or damage that could not be removed
            self._forget()  # numba lists a file before writing it, and an older one of that name holds other code

    def _forget(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when a kernel is missing from the cache."""

    told = False

    def on_start(self, started: Any) -> None:
        if not self.told and started.data["dispatcher"] in _kernels:
            self.told = True
            _log.warning("Compiling kernels for this processor. That takes some seconds, and is cached.")

    def on_end(self, ended: Any) -> None:
        """Nothing to add."""


event.register("numba:compile", _CompileNotice())
free_at_fork(global_compiler_lock._lock)  # held while a kernel compiles or loads
