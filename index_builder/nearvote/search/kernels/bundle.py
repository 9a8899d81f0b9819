"""A sieve's arrays as one native object. Unpacking them anew on every call would double a single query's time."""

from typing import Any

from numba import types
from numba.experimental import structref

from nearvote.contract import Array
from nearvote.runtime.jit import kernel
from nearvote.search.kernels.bounds import Tables
from nearvote.search.kernels.distance import Key
from nearvote.search.kernels.projection import Projection


@structref.register
class _BundleType(types.StructRef):  # type: ignore[misc]
    """The numba type of a `Bundle`."""


class Bundle(structref.StructRefProxy):  # type: ignore[misc]
    """Kernels read its fields: `key`, `projection`, `tables` and the raw `references`."""


structref.define_proxy(Bundle, _BundleType, ["key", "projection", "tables", "references"])


@kernel
def bundle(key: Key, projection: Projection, tables: Tables, references: Array) -> Any:
    """Make a `Bundle`."""
    return Bundle(key, projection, tables, references)
