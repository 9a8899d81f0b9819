"""The kernels behind `gradients`. They call no library function, so every processor gives the same bytes.

An image lies in flat float32 planes, one for each channel, inside a frame of one repeated pixel. A pixel's
neighbours are then at fixed offsets, and a whole plane is one long loop that the compiler vectorises.
"""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import kernel, subroutine

ORIENTATIONS = 12  # over the full circle: dark-to-light differs from light-to-dark
HUES = 4  # slots for colour. Release 0.1.0 had 2, with signed sums

# These were chosen by hold-out accuracy on the training images of MNIST, Fashion-MNIST and CIFAR-10 together.
_FAINT_SLOPE = np.float32(16)  # gradients shorter than this are damped, since noise and JPEG make them too
_FAINT_CELL = np.float32(0.1)  # of the mean cell's energy; keeps blank cells from being amplified into noise
_EVEN_SHARE = np.float32(0.6)  # of a cell's mean vote, removed because clutter votes for all orientations alike
_RED_GREEN, _YELLOW_BLUE = np.float32(0.35), np.float32(0.2)

# A byte's steps to the histograms' root mean square, and the bytes that stand for zero.
_STEPS, _HISTOGRAM_ZERO, _COLOR_ZERO = np.float32(24), np.float32(64), np.float32(128)
_HUE_STEPS = np.float32(11)
_TINY = np.float32(1e-6)


class Grid(NamedTuple):
    """How images of one size are shrunk and pooled."""

    block_height: int  # so many pixels are averaged into one
    block_width: int
    rows: Array  # (cells down, shrunk height): each cell's weight on each row of pixels
    columns: Array  # (cells across, shrunk width)


@kernel
def describe(images: Array, grid: Grid, deskew: bool, vectors: Array) -> None:
    """Fill `vectors` (n, cells * slots) from `images` (n, height, width, channels), both of bytes."""
    channels = images.shape[3]
    (down, height), (across, width) = grid.rows.shape, grid.columns.shape
    cells = down * across
    slots = vectors.shape[1] // cells
    framed = (height + 2) * (width + 2)
    sums = np.empty(images.shape[2] * channels, np.uint32)
    planes, upright = np.zeros((channels, framed), np.float32), np.zeros((channels, framed), np.float32)
    slopes = np.zeros((3, framed), np.float32)
    # Each pixel casts two votes for orientations and, in colour, one along each of two colour axes.
    ballots = np.zeros((2 if slots == ORIENTATIONS else 4, framed), np.uint32)
    amounts = np.zeros(ballots.shape, np.float32)
    for vote in range(2, len(ballots)):
        ballots[vote] = ORIENTATIONS + vote - 2
    strips = np.empty((width, down * slots), np.float32)
    pooled = np.empty((across, down * slots), np.float32)
    by_cell = pooled.reshape(cells, slots)
    shapes, energies = np.empty((ORIENTATIONS, cells), np.float32), np.empty((2, cells), np.float32)

    for row in range(len(images)):
        _shrink(images[row].reshape(images.shape[1], len(sums)), grid, sums, planes)
        if deskew:
            _stand_upright(planes, height, width, upright)
        source = upright if deskew else planes
        _frame(source, height, width)
        _steepest_slopes(source, width + 2, slopes)
        _vote_for_orientations(slopes, ballots, amounts)
        if slots > ORIENTATIONS:
            _vote_for_colors(source, amounts)
        if slots == ORIENTATIONS + HUES:
            _part_by_sign(ballots, amounts)
        _pool(ballots, amounts, grid, strips, pooled)
        _balance(by_cell, shapes, energies)
        _write_bytes(shapes, by_cell, energies[0], vectors[row])


@subroutine
def _shrink(image: Array, grid: Grid, sums: Array, planes: Array) -> None:
    """Average blocks of `image` (height, width * channels) into the inside of the frames."""
    channels, height, width = len(planes), grid.rows.shape[1], grid.columns.shape[1]
    share = np.float32(1 / (grid.block_height * grid.block_width))
    for y in range(height):
        line = image[y * grid.block_height]
        for at in range(len(sums)):
            sums[at] = line[at]
        for below in range(1, grid.block_height):
            line = image[y * grid.block_height + below]
            for at in range(len(sums)):
                sums[at] += line[at]
        for channel in range(channels):
            target = planes[channel, (y + 1) * (width + 2) + 1 :]
            for x in range(width):
                target[x] = 0
            for beside in range(grid.block_width):
                for x in range(width):
                    source = np.uint64((x * grid.block_width + beside) * channels + channel)
                    target[x] += np.float32(sums[source]) * share


@subroutine
def _stand_upright(planes: Array, height: int, width: int, upright: Array) -> None:
    """Move the ink's centre to the middle, and shear it until its x and y are uncorrelated."""
    center_y, center_x, lean = _moments(planes, height, width)
    for y in range(height):
        from_middle = y - (height - 1) / 2
        source_y = min(max(center_y + from_middle, 0.0), height - 1.0)
        top = int(source_y)
        offset = min(max(center_x - (width - 1) / 2 + lean * from_middle, -width), width)
        shift = int(np.floor(offset))
        down, right = np.float32(source_y - top), np.float32(offset - shift)
        for channel in range(len(planes)):
            above = planes[channel, (top + 1) * (width + 2) + 1 :]
            below = planes[channel, (min(top + 1, height - 1) + 1) * (width + 2) + 1 :]
            target = upright[channel, (y + 1) * (width + 2) + 1 :]
            at = min(max(shift, 0), width - 1)
            previous = above[at] + down * (below[at] - above[at])
            for x in range(width):
                beside = np.uint64(min(max(x + shift + 1, 0), width - 1))
                following = above[beside] + down * (below[beside] - above[beside])
                target[x] = previous + right * (following - previous)
                previous = following


@subroutine
def _moments(planes: Array, height: int, width: int) -> tuple[float, float, float]:
    """The ink's centre, and its x for each step in y. Ink is what differs from the border, whether dark or light."""
    mass = sum_x = sum_y = sum_xy = sum_yy = 0
    for plane in planes:
        inside = plane[width + 3 :]
        border = 0
        for x in range(width):
            border += int(inside[x]) + int(inside[(height - 1) * (width + 2) + x])
        for y in range(height):
            border += int(inside[y * (width + 2)]) + int(inside[y * (width + 2) + width - 1])
        paper = np.float32(np.rint(border / (2 * (height + width))))
        for y in range(height):
            line = inside[y * (width + 2) :]
            line_mass = line_x = np.int32(0)
            for x in range(width):
                contrast = line[x] - paper
                ink = np.int32(contrast * contrast)  # squared, so that the paper's grain weighs little
                line_mass = np.int32(line_mass + ink)
                line_x = np.int32(line_x + ink * np.int32(x))
            mass += int(line_mass)
            sum_x += int(line_x)
            sum_y += int(line_mass) * y
            sum_xy += int(line_x) * y
            sum_yy += int(line_mass) * y * y
    if mass == 0:
        return (height - 1) / 2, (width - 1) / 2, 0.0
    center_y, center_x = sum_y / mass, sum_x / mass
    lean = (sum_xy / mass - center_x * center_y) / (sum_yy / mass - center_y * center_y + 1e-6)
    return center_y, center_x, min(max(lean, -1.0), 1.0)  # past 45 degrees it is a dash, not a slant


@subroutine
def _frame(planes: Array, height: int, width: int) -> None:
    stride = width + 2
    for channel in range(len(planes)):
        plane = planes[channel]
        for y in range(1, height + 1):
            plane[y * stride] = plane[y * stride + 1]
            plane[y * stride + width + 1] = plane[y * stride + width]
        top, first, last, bottom = plane, plane[stride:], plane[height * stride :], plane[(height + 1) * stride :]
        for x in range(stride):
            top[x], bottom[x] = first[x], last[x]


@subroutine
def _steepest_slopes(planes: Array, stride: int, slopes: Array) -> None:
    """Fill `slopes` with dx, dy and dx^2 + dy^2, by central differences in the channel where they are steepest."""
    along_x, along_y, steepness = slopes[0, stride:], slopes[1, stride:], slopes[2, stride:]
    for channel in range(len(planes)):
        plane = planes[channel]
        left, right, above, below = plane[stride - 1 :], plane[stride + 1 :], plane, plane[2 * stride :]
        for at in range(len(below)):
            dx, dy = right[at] - left[at], below[at] - above[at]
            square, best, best_dx, best_dy = dx * dx + dy * dy, steepness[at], along_x[at], along_y[at]
            steeper = (square > best) | (channel == 0)
            along_x[at] = dx if steeper else best_dx
            along_y[at] = dy if steeper else best_dy
            steepness[at] = square if steeper else best


@subroutine
def _vote_for_orientations(slopes: Array, ballots: Array, amounts: Array) -> None:
    """Share each gradient's damped length between the two orientations that its angle lies between."""
    along_x, along_y, steepness = slopes[0], slopes[1], slopes[2]
    before, after, to_before, to_after = ballots[0], ballots[1], amounts[0], amounts[1]
    turn, half, quarter = np.float32(ORIENTATIONS), np.float32(ORIENTATIONS / 2), np.float32(ORIENTATIONS / 4)
    for at in range(len(steepness)):
        dx, dy = along_x[at], along_y[at]
        run, rise = abs(dx), abs(dy)
        ratio = min(run, rise) / (max(run, rise) + _TINY)
        # arctan(r) is r * (pi/4 + 0.273 * (1 - r)) on [0, 1], to within a quarter of a degree.
        angle = ratio * turn * (np.float32(1 / 8) + np.float32(0.273 / (2 * np.pi)) * (np.float32(1) - ratio))
        angle = quarter - angle if rise > run else angle
        angle = half - angle if dx < 0 else angle
        angle = turn - angle if dy < 0 else angle
        slot = np.int32(min(angle, turn - np.float32(1)))
        length = steepness[at] / (np.sqrt(steepness[at]) + _FAINT_SLOPE)
        later = length * (angle - np.float32(slot))
        before[at] = slot
        after[at] = 0 if slot == ORIENTATIONS - 1 else slot + 1
        to_before[at] = length - later
        to_after[at] = later


@subroutine
def _vote_for_colors(planes: Array, amounts: Array) -> None:
    red, green, blue, red_green, yellow_blue = planes[0], planes[1], planes[2], amounts[2], amounts[3]
    for at in range(len(red)):
        red_green[at] = (red[at] - green[at]) * _RED_GREEN
        yellow_blue[at] = (red[at] + green[at] - blue[at] - blue[at]) * _YELLOW_BLUE


@subroutine
def _part_by_sign(ballots: Array, amounts: Array) -> None:
    """Give red, green, yellow and blue a slot each, so that opposite colours within a cell do not cancel."""
    for axis in range(2):
        ballot, amount = ballots[2 + axis], amounts[2 + axis]
        for at in range(len(amount)):
            ballot[at] = ORIENTATIONS + 2 * axis + (amount[at] < 0)
            amount[at] = abs(amount[at])


@subroutine
def _pool(ballots: Array, amounts: Array, grid: Grid, strips: Array, pooled: Array) -> None:
    """Sum the votes under each cell's window: down into `strips` (x, cell, slot), then across into `pooled`."""
    (down, height), width = grid.rows.shape, len(strips)
    slots = strips.shape[1] // down
    strips[:] = 0
    pooled[:] = 0
    for vote in range(len(ballots)):
        for y in range(height):
            start = (y + 1) * (width + 2) + 1
            ballot, amount = ballots[vote, start:], amounts[vote, start:]
            for cell in range(down):
                weight, first = grid.rows[cell, y], np.uint64(cell * slots)
                if weight > 0:
                    for x in range(width):
                        strips[x, first + ballot[x]] += weight * amount[x]
    for cell in range(len(pooled)):
        total = pooled[cell]
        for x in range(width):
            weight, strip = grid.columns[cell, x], strips[x]
            if weight > 0:
                for at in range(len(total)):
                    total[at] += weight * strip[at]


@subroutine
def _balance(by_cell: Array, shapes: Array, scratch: Array) -> None:
    """Fill `shapes` (orientation, cell) with the votes' square roots, with contrast half evened out among cells."""
    cells = len(by_cell)
    gains, means = scratch[0], scratch[1]
    scratch[:] = 0
    for slot in range(ORIENTATIONS):
        roots = shapes[slot]
        for cell in range(cells):
            roots[cell] = by_cell[cell, slot]
        for cell in range(cells):
            gains[cell] += roots[cell]
            roots[cell] = np.sqrt(max(roots[cell], np.float32(0)))
            means[cell] += roots[cell]
    floor = _FAINT_CELL * _total(gains) / np.float32(cells) + _TINY
    for cell in range(cells):
        gains[cell] = np.float32(1) / np.sqrt(np.sqrt(gains[cell] + floor))
        means[cell] *= _EVEN_SHARE / np.float32(ORIENTATIONS)
    for slot in range(ORIENTATIONS):
        roots = shapes[slot]
        for cell in range(cells):
            roots[cell] = (roots[cell] - means[cell]) * gains[cell]


@subroutine
def _write_bytes(shapes: Array, by_cell: Array, squares: Array, vector: Array) -> None:
    """Scale the histograms to a fixed length, and follow them with the cells' colours."""
    cells, slots = by_cell.shape
    squares[:] = 0
    for slot in range(ORIENTATIONS):
        roots = shapes[slot]
        for cell in range(cells):
            squares[cell] += roots[cell] * roots[cell]
    scale = _STEPS / (np.sqrt(_total(squares) / np.float32(shapes.size)) + _TINY)
    for slot in range(ORIENTATIONS):
        roots, target = shapes[slot], vector[slot * cells :]
        for cell in range(cells):
            target[cell] = _to_byte(_HISTOGRAM_ZERO + roots[cell] * scale)
    for slot in range(ORIENTATIONS, slots):
        for cell in range(cells):
            total = by_cell[cell, slot]
            is_hue = slots == ORIENTATIONS + HUES
            vector[slot * cells + cell] = _to_byte(_HUE_STEPS * np.sqrt(total) if is_hue else _COLOR_ZERO + total)


@subroutine
def _total(values: Array) -> np.float32:
    total = np.float32(0)
    for value in values:
        total += value
    return total


@subroutine
def _to_byte(value: np.float32) -> np.int32:
    return np.int32(min(max(value + np.float32(0.5), np.float32(0)), np.float32(255)))
