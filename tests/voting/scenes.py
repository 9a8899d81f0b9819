"""Classes of Gaussian clouds, whose true posterior is known."""

import numpy as np

MEANS = np.random.default_rng(0).normal(size=(12, 32)) * 0.55


def cloud(count, seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(len(MEANS), size=count)
    return MEANS[classes] + rng.normal(size=(count, 32)), classes


def shots(scenes, seed):
    """Six shots of each scene, in no order."""
    (points, classes), rng = cloud(scenes, seed), np.random.default_rng(seed)
    groups = rng.permutation(np.arange(scenes).repeat(6))
    return (
        points[groups] + rng.normal(size=(len(groups), 32)) * rng.random((len(groups), 1)) * 0.4,
        classes[groups],
        groups,
    )
