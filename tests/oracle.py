"""Brute force in plain numpy, sharing no code with nearvote."""

import numpy as np


def distances(references, queries, metric):
    """Every query's distance to every reference, (queries, references). Exact for 8-bit data under L1 and L2."""
    references = np.asarray(references, np.float64).reshape(len(references), -1)
    queries = np.asarray(queries, np.float64).reshape(len(queries), -1)
    if metric == "l1":
        return np.array([np.abs(references - query).sum(axis=1) for query in queries])
    if metric == "l2":
        return np.sqrt([np.square(references - query).sum(axis=1) for query in queries])
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(references, axis=1))
    return 1 - np.divide(queries @ references.T, lengths, out=np.zeros_like(lengths), where=lengths > 0)


def nearest(references, queries, k, metric):
    """The k nearest references' positions and distances, ordered by distance and then by position."""
    table = distances(references, queries, metric)
    order = np.argsort(table, axis=1, kind="stable")[:, :k]
    return order, np.take_along_axis(table, order, axis=1)
