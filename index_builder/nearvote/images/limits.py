"""The bounds on one picture."""

MAX_PIXELS = 250_000_000
"""Above any camera's photos. A larger picture is refused from its header."""

SMALL_PIXELS = 256 * 256
"""Covers the sizes that data sets are prepared in, and no camera's. These are decoded whole, and keep their size."""
