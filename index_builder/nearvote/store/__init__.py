"""The references of an index, in memory and on disk. The design is Lucene's.

A `Snapshot` is one version: immutable *segments*, each with a mask of its *tombstones*, and a small append-only *tail*.
A `Change` makes the next snapshot, at a cost that follows the change. *Compaction* merges the tail and small segments,
and drops what was removed. On disk, a *manifest* names the segments' files and a *log* of the changes made since; a
*checkpoint* is a compaction that writes a new manifest and starts a new log.
"""

from nearvote.store.applying import first_fit
from nearvote.store.changes import Change
from nearvote.store.columns import Blobs, Field
from nearvote.store.compaction import reshaped
from nearvote.store.durable import FolderStore, save
from nearvote.store.folder import check_destination, writing
from nearvote.store.geometry import Geometry
from nearvote.store.labels import Labels
from nearvote.store.layout import Loader, stored_size, stored_version
from nearvote.store.manifest import MANIFEST, Location, OpenManifest, as_folder
from nearvote.store.members import Member, Selection
from nearvote.store.memory import Plan, Store
from nearvote.store.segment import NAMES, Lazy, Segment
from nearvote.store.snapshot import Drift, Snapshot

__all__ = [
    "MANIFEST",
    "NAMES",
    "Blobs",
    "Change",
    "Drift",
    "Field",
    "FolderStore",
    "Geometry",
    "Labels",
    "Lazy",
    "Loader",
    "Location",
    "Member",
    "OpenManifest",
    "Plan",
    "Segment",
    "Selection",
    "Snapshot",
    "Store",
    "as_folder",
    "check_destination",
    "first_fit",
    "reshaped",
    "save",
    "stored_size",
    "stored_version",
    "writing",
]
