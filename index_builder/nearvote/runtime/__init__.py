"""How the builder's work runs: one thread budget, compiled kernels and progress reports.

`nearvote.runtime.jit` is left out of this module's names, since importing it loads numba.
"""

from nearvote.runtime.deadlines import seconds_left, until
from nearvote.runtime.folders import cache_folder
from nearvote.runtime.progress import Advance, reporting, step
from nearvote.runtime.threads import cpu_budget, free_at_fork, give_way, native_threads, run_parts, thread_count

__all__ = [
    "Advance",
    "cache_folder",
    "cpu_budget",
    "free_at_fork",
    "give_way",
    "native_threads",
    "reporting",
    "run_parts",
    "seconds_left",
    "step",
    "thread_count",
    "until",
]
