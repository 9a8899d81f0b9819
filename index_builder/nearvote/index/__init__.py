"""Indexes: building, storing, changing, searching and voting.

`Index` is a handle on one immutable `Contents`, which a change replaces. A query passes through its `Pipeline` (shape,
scale, features), its searcher (ids and distances), its `Catalog` (labels and names) and the vote.
"""

from nearvote.index.auditing import Audit, Duplicates, Leak, Suspect, audit
from nearvote.index.building import parse_build
from nearvote.index.index import Index
from nearvote.index.options import BuildOptions, DefaultOptions, Settings
from nearvote.index.storage.folder import check_destination
from nearvote.index.storage.manifest import MANIFEST, stored_version
from nearvote.index.streaming import build_stored
from nearvote.index.tuning import Trial, Tuning, build_tuned, tune
from nearvote.index.voting import vote_by_label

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
    "stored_version",
    "tune",
    "vote_by_label",
]
