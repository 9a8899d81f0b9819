"""Plots as inline SVG. They hold only numbers and fixed words: users' names go in the page's own legend."""

import io
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from nearvote.evaluation.reliability import Bins, Cuts, Threshold
from nearvote.evaluation.scores import Interval, accuracy_interval, frontier

# Told apart with any colour vision (Okabe and Ito's palette), and by shape in print.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("P", "✚"))
_CURVE_POINTS = 200
_INK = "#4a5361"
_THEME: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nearvote",
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.edgecolor": "#c5cbd3",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf0",
    "xtick.color": _INK,
    "ytick.color": _INK,
}


class Style(NamedTuple):
    """How one series is drawn. `glyph` is its marker as a character, for the legend."""

    color: str
    marker: str
    glyph: str


class Point(NamedTuple):
    """A setting on a plot of quality against speed."""

    style: Style
    x: float
    y: float
    interval: Interval | None
    exact: bool


class Curve(NamedTuple):
    """Accuracy against k for one combination of the other options."""

    style: Style
    ks: Sequence[int]
    folds: Sequence[Sequence[float]]
    means: Sequence[float]
    spreads: Sequence[float]


def styles(count: int) -> list[Style]:
    """A style for each series."""
    return [Style(color, *marker) for _, color, marker in zip(range(count), cycle(_COLORS), cycle(_MARKERS))]


def trade_off(points: Sequence[Point], x_label: str, y_label: str, *, lower_is_faster: bool) -> Markup:
    """Quality against speed, with a line through the frontier. Exact settings are filled, approximate ones hollow."""
    speeds = [-point.x if lower_is_faster else point.x for point in points]
    marks = frontier(speeds, [point.y for point in points])
    best = sorted((point.x, point.y) for point, marked in zip(points, marks, strict=True) if marked)

    def draw(axes: Axes) -> None:
        xs, ys = zip(*best, strict=True)
        axes.plot(xs, ys, color="#ffd95e", linewidth=3, marker="o", markersize=16, markeredgewidth=0, gid="frontier")
        for style, x, y, interval, exact in points:
            if interval:
                axes.vlines(x, *interval, color=style.color, alpha=0.35, linewidth=1.2)
            fill = style.color if exact else "white"
            axes.plot(x, y, style.marker, color=style.color, markerfacecolor=fill, markersize=7, markeredgewidth=1.5)
        _log_scale(axes, [point.x for point in points])
        axes.margins(y=0.1)
        axes.set(xlabel=x_label, ylabel=y_label)

    return _svg(draw)


def reliability(bins: Bins) -> Markup:
    """Accuracy against confidence. A mark's area follows its number of queries, and its bar is the 95% interval."""

    def draw(axes: Axes) -> None:
        lows, highs = zip(*map(accuracy_interval, bins.correct.tolist(), bins.counts.tolist()), strict=True)
        axes.plot((0, 1), (0, 1), color=_INK, linewidth=1, linestyle=":")
        axes.vlines(bins.confidence, lows, highs, color=_COLORS[0], alpha=0.35, linewidth=1.2)
        areas = 12 + 250 * bins.counts / bins.counts.sum()
        axes.scatter(bins.confidence, bins.correct / bins.counts, areas, _COLORS[0], gid="reliability", clip_on=False)
        axes.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def precision_by_kept(found: Cuts, wanted: float, reached: Threshold | None) -> Markup:
    """The accuracy of the surest answers, against the share of all queries that they are."""
    shown = np.unique(np.linspace(0, len(found.kept) - 1, _CURVE_POINTS).round().astype(np.intp))

    def draw(axes: Axes) -> None:
        axes.axhline(wanted, color=_INK, linewidth=1, linestyle=":")
        axes.plot(found.kept[shown], found.precision[shown], color=_COLORS[0], marker="." if len(shown) < 20 else "")
        if reached:
            axes.plot(reached.kept, reached.precision, "o", color="#ffd95e", markersize=16, zorder=1, gid="threshold")
        axes.margins(y=0.1)
        axes.set(xlabel="Queries kept, the surest first", ylabel="Right among them", xlim=(0, 1.04))
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def accuracy_by_k(curves: Sequence[Curve], span: tuple[float, float], winner: tuple[int, float] | None) -> Markup:
    """Each fold as a dot, and the mean with one standard deviation as a bar. `winner` is on the first curve."""
    ks = sorted({k for curve in curves for k in curve.ks})

    def draw(axes: Axes) -> None:
        # One slot for each k keeps any grid legible, and leaves room to set the curves side by side.
        for place, curve in enumerate(curves):
            shift = (place - (len(curves) - 1) / 2) * 0.2
            xs = [ks.index(k) + shift for k in curve.ks]
            color = curve.style.color
            axes.plot(xs, curve.folds, ".", color=color, alpha=0.4, markersize=7, markeredgewidth=0)
            axes.errorbar(
                xs, curve.means, curve.spreads, color=color, marker=curve.style.marker, markersize=4.5, lw=1.3
            )
            if winner and place == 0:
                x = ks.index(winner[0]) + shift
                axes.plot(x, winner[1], "o", color="#ffd95e", markersize=16, zorder=1, gid="winner")
        axes.update_datalim([(0, end) for end in span])  # so that all panels share one scale
        axes.autoscale_view()
        every = -(-len(ks) // 12)
        axes.set_xticks(range(len(ks))[::every], map(str, ks[::every]))
        axes.set(xlabel="k", ylabel="Accuracy", xlim=(-0.5, len(ks) - 0.5))

    return _svg(draw)


def _log_scale(axes: Axes, values: Sequence[float]) -> None:
    low, high = min(values) / 1.5, max(values) * 1.5
    axes.set(xscale="log", xlim=(low, high))
    steps = (1, 2, 3, 5) if high < 10 * low else (1, 3) if high < 300 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / 1000:g}k" if x >= 1000 else f"{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _svg(draw: Callable[[Axes], None]) -> Markup:
    text = io.StringIO()
    with matplotlib.rc_context(_THEME):
        figure = Figure((4.7, 3.2), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        low, high = axes.get_ylim()
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
        axes.set_yticks([tick for tick in ticks if max(low, 0) <= tick <= min(high, 1 + 1e-9)])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return Markup(svg[svg.index("<svg") :])
