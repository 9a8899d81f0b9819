"""Vectors -> neighbours.

A `Space` fixes what distance means. A `Searcher` of any kind (`flat`, `ivf`, `sieve`) narrows the references down in
its own way, and leaves the order to the one exact key in `kernels.distance`: distance, then id.
"""

from nearvote.search.amended import Amended
from nearvote.search.kinds import build_searcher, restore_searcher
from nearvote.search.results import Found, Stored, merge
from nearvote.search.searcher import Searcher
from nearvote.search.space import Space

__all__ = ["Amended", "Found", "Searcher", "Space", "Stored", "build_searcher", "merge", "restore_searcher"]
