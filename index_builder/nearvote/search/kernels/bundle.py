"""A sieve's arrays as one native object. Unpacking them anew on every call would double a single query's time."""

from typing import Any

from numba import types
from numba.experimental import structref

from nearvote.contract import Array
from nearvote.runtime.jit import kernel
from nearvote.search.kernels.bounds import Allowed, Tables
from nearvote.search.kernels.distance import Formula
from nearvote.search.kernels.projection import Projection


@structref.register
class _BundleType(types.StructRef):  # type: ignore[misc]
    """The numba type of a `Bundle`."""


class Bundle(structref.StructRefProxy):  # type: ignore[misc]
    """Kernels read its fields: `formula`, `projection`, `tables`, `allowed`, the raw `references` and their `ids`."""


structref.define_proxy(Bundle, _BundleType, ["formula", "projection", "tables", "allowed", "references", "ids"])


@kernel
def bundle(
    formula: Formula, projection: Projection, tables: Tables, allowed: Allowed, references: Array, ids: Array
) -> Any:
    """Make a `Bundle`."""
    return Bundle(formula, projection, tables, allowed, references, ids)
