"""A vision transformer as numba kernels: `products` under `layers` under `transformer`.

Sums are taken in integers, or in floats in one fixed order, and no function of the C library is called. So an embedding
has the same bits whatever the batch, the number of threads, or the instruction set, provided that it has FMA.
"""
