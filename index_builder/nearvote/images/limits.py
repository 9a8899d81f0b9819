"""The bounds on one picture."""

MAX_PIXELS = 250_000_000
"""Above any camera's photos. A larger picture is refused from its header."""

MAX_LENGTH = 100_000
"""Of either side. Each row costs memory of its own, so a count of pixels alone would not bound a thin picture."""

SMALL_PIXELS = 256 * 256
"""Covers the sizes that data sets are prepared in, and no camera's. These are decoded whole, and keep their size."""
