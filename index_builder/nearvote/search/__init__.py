"""Vectors -> neighbours.

A `Space` fixes what distance means. A `Searcher` of any kind (`flat`, `ivf`, `sieve`) narrows the references down in
its own way, and leaves the order to the one exact key in `kernels.distance`: distance, then id. Searchers never change.
A `Mask` limits a search to some of the references, and one searcher can go on from the result of another.
"""

from nearvote.search.kernels.nearest import MISSING
from nearvote.search.kinds import build_searcher, restore_searcher
from nearvote.search.mask import Mask
from nearvote.search.references import References
from nearvote.search.request import Queries
from nearvote.search.results import Found, Stored, merge
from nearvote.search.scan import Scan
from nearvote.search.searcher import Searcher
from nearvote.search.space import Space

__all__ = [
    "MISSING",
    "Found",
    "Mask",
    "Queries",
    "References",
    "Scan",
    "Searcher",
    "Space",
    "Stored",
    "build_searcher",
    "merge",
    "restore_searcher",
]
