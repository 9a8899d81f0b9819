"""The sieve: search that discards most references, unread, by cheap lower bounds on their distances.

`components` (L2, cosine) and `groups` (L1) learn bounds of many widths from a sample. `plan` chooses the few that make
the levels. `packing` encodes the references at those levels and stores them in cells, and `engine` searches them.
`selection` puts a mask in their order.
"""

from nearvote.search.sieve.engine import Sieve

__all__ = ["Sieve"]
