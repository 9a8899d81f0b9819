"""Fills the kernel cache: `python -m tests.search.warm`."""

import numpy as np

from nearvote.search import Space, build_searcher

if __name__ == "__main__":
    pixels = np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8)
    for vectors in (pixels, pixels / np.float32(255), pixels / 255):
        for kind in ("sieve", "flat"):
            build_searcher(vectors, Space.fit(vectors, "l2", "center"), kind).warm()
