"""The bound on one picture."""

MAX_PIXELS = 250_000_000
"""Above any camera's photos. A larger picture is refused from its header."""
