"""Indexes: building, storing, changing, searching and voting.

`Index` is a handle on one immutable `Contents`, which a change replaces. A query passes through its `Intake` (shape,
scale, features), its searcher (ids and distances), its `Catalog` (labels and names) and the vote.
"""

from nearvote.index.index import Index
from nearvote.index.options import BuildOptions, DefaultOptions, Settings
from nearvote.index.storage.folder import check_destination
from nearvote.index.storage.manifest import MANIFEST, stored_version
from nearvote.index.streaming import build_stored
from nearvote.index.voting import vote_by_label

__all__ = [
    "MANIFEST",
    "BuildOptions",
    "DefaultOptions",
    "Index",
    "Settings",
    "build_stored",
    "check_destination",
    "stored_version",
    "vote_by_label",
]
