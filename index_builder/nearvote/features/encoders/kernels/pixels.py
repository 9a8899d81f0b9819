"""The work on pixels around the network: resizing, and the colour histogram."""

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined, kernel, whole

HUES, SATURATIONS, VALUES = 32, 4, 2
_SAMPLES = 64  # along a side, at least


@kernel
def resample(image: Array, rows: Array, weights: Array, out: Array) -> None:
    """`out[x, i] = sum(weights[i, t] * image[rows[i, t], x] for t)`"""
    _, width, channels = image.shape
    lines, line = image.reshape(len(image), -1), np.empty(width * channels, np.float32)
    for new in range(len(rows)):
        line[:] = 0
        for tap in range(rows.shape[1]):
            old, weight = lines[rows[new, tap]], weights[new, tap]
            for place in range(len(line)):
                line[place] += weight * np.float32(old[place])
        for column in range(width):
            for channel in range(channels):
                out[column, new, channel] = line[column * channels + channel]


@inlined
def _window(place: int, length: int) -> float:
    """A bell that falls from 1 in the middle to 0 at the edges."""
    offset = (2 * place + 1) / length - 1
    height = 1 - offset * offset
    return height * height * height


@inlined
def _between(share: float, bins: int) -> tuple[int, float]:
    """The lower of the two bins nearest to a value from 0 to 1, and the upper one's part of the vote."""
    position = min(max(share * bins - 0.5, 0.0), bins - 1.0)
    lower = min(int(position), bins - 2)
    return lower, position - lower


@kernel
def count_colours(image: Array, counts: Array) -> None:
    """Add a uint8 image's pixels to (HUES, SATURATIONS, VALUES) counts. The middle, where the subject is, counts most.

    A vote is shared between neighbouring bins, so that a slight change of light moves the histogram slightly.
    """
    height, width, channels = image.shape
    down, across = max(1, height // _SAMPLES), max(1, width // _SAMPLES)
    for y in range(down // 2, height, down):
        for x in range(across // 2, width, across):
            red, green = whole(image[y, x, 0]), whole(image[y, x, min(1, channels - 1)])
            blue = whole(image[y, x, min(2, channels - 1)])
            top = max(red, green, blue)
            spread = top - min(red, green, blue)
            if top == red:
                turn = green - blue + 6 * spread
            else:
                turn = blue - red + 2 * spread if top == green else red - green + 4 * spread
            angle = turn * (HUES / 6) / max(spread, 1)
            hue, next_hue = int(angle), angle - int(angle)
            saturation, stronger = _between(spread / max(top, 1), SATURATIONS)
            value, brighter = _between(top / 255, VALUES)
            vote = _window(y, height) * _window(x, width)
            for h in range(2):
                for s in range(2):
                    part = vote * (next_hue if h else 1 - next_hue) * (stronger if s else 1 - stronger)
                    counts[(hue + h) % HUES, saturation + s, value] += part * (1 - brighter)
                    counts[(hue + h) % HUES, saturation + s, value + 1] += part * brighter
