"""Indexes: building, storing, changing, searching and voting.

`Index` is a handle on a store, whose snapshots are immutable. A query passes through the snapshot's pipeline (shape,
scale, features), its segments (ids and distances) and the vote (`answering`). A change is checked here (`adding`,
`changes`), and made by the store.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nearvote.index.building import parse_build
from nearvote.index.index import Index
from nearvote.index.options import BuildOptions, DefaultOptions, Settings
from nearvote.index.stored import check_destination, rebuild, stored_info
from nearvote.index.streaming import build_stored
from nearvote.store import MANIFEST, stored_version
from nearvote.voting import vote_by_label

if TYPE_CHECKING:
    from nearvote.analysis.audit import Audit, Duplicates, Leak, Suspect, audit
    from nearvote.analysis.tuning import Trial, Tuning, build_tuned, tune

# The manual has these here. Their package builds on this one, so they are looked up at their first use.
_ANALYSIS = {
    **dict.fromkeys(("Audit", "Duplicates", "Leak", "Suspect", "audit"), "nearvote.analysis.audit"),
    **dict.fromkeys(("Trial", "Tuning", "build_tuned", "tune"), "nearvote.analysis.tuning"),
}

__all__ = [
    "MANIFEST",
    "Audit",
    "BuildOptions",
    "DefaultOptions",
    "Duplicates",
    "Index",
    "Leak",
    "Settings",
    "Suspect",
    "Trial",
    "Tuning",
    "audit",
    "build_stored",
    "build_tuned",
    "check_destination",
    "parse_build",
    "rebuild",
    "stored_info",
    "stored_version",
    "tune",
    "vote_by_label",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ANALYSIS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_ANALYSIS[name]), name)
