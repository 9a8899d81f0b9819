"""Holds the kernels to the brute force on every scene, and prints a digest of the answers' bits."""

import hashlib

from tests.search import scenes
from tests.search.judging import METRICS, NORMALIZATIONS, hold_to_brute_force

SIZES = [(scene, 700, 35 + 3 * place) for place, scene in enumerate(scenes.SCENES)]
SIZES += [(scenes.detailed_images, 4000, 600), (scenes.black_and_white, 4, 33_100), (scenes.noise, 1, 1)]


def fingerprint():
    digest = hashlib.sha256()
    for place, (scene, count, width) in enumerate(SIZES):
        case = scenes.make_case(scene, count, width)
        for turn, metric in enumerate(METRICS):
            normalize = NORMALIZATIONS[(place + turn) % len(NORMALIZATIONS)]
            for ranking in hold_to_brute_force(case, metric, normalize, {1, min(10, count)}, ("sieve", "flat")):
                digest.update(ranking.ids.tobytes() + ranking.distances.tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    from numba.core.registry import cpu_target

    import nearvote.search

    print(fingerprint(), cpu_target.target_context.codegen().magic_tuple()[1], nearvote.search.__file__, sep="\n")
