"""The `nearvote` command: parsing and printing.

Modules here import only the standard library and typer at the top, and the rest inside each command. Loading numpy
alone would take most of the time that `--help` may take.
"""

import atexit
import gc
import sys
from collections.abc import Sequence

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    # Collecting among numba's objects, as they are imported and at the exit, would take a third of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        from nearvote.cli.app import run

        status = run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        print("Interrupted.", file=sys.stderr)
    return status
