"""Charts, as SVG."""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from blankverse.display import escape_control_characters, format_number
from blankverse.evaluation.studies.scaling import Law, Point

Line = tuple[Sequence[float], Sequence[float]]

SIGNATURE = r"<\?xml .*<dc:title>blankverse</dc:title>"
"""The start of a chart's file."""

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "blankverse",
    "text.parse_math": False,  # A run's name may hold dollar signs.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_MOST_POINTS = 500
_INCHES = (5.6, 3.4)
_LETTERS_ACROSS, _INCHES_A_LINE = 78, 0.2
"""Of a legend's text."""
_COLOURS = [matplotlib.colormaps["tab20"](at) for at in (*range(0, 20, 2), *range(1, 20, 2))]
"""The usual ten, and then their tints."""


def by_layer(title: str, figure: str, scores: Mapping[str, float]) -> bytes:
    """Those that are not named by a layer's number are level lines."""
    layers = {int(name): score for name, score in scores.items() if name.isdecimal()}
    with _chart(title, "layer (0 is the embeddings)", figure) as (axes, svg):
        axes.plot(list(layers), list(layers.values()), marker="o", label="one layer")
        for at, name in enumerate((name for name in scores if not name.isdecimal()), 1):
            axes.axhline(scores[name], color=f"C{at}", linestyle="--", label=name)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.legend()
    return svg.getvalue()


def plot_bars(title: str, values: Mapping[str, float]) -> bytes:
    with _chart(title, "") as (axes, svg):
        drawn = axes.barh(
            range(len(values)), list(values.values()), tick_label=list(map(escape_control_characters, values))
        )
        axes.bar_label(drawn, fmt="%.2f", padding=3)
        axes.invert_yaxis()
        axes.grid(visible=False)
    return svg.getvalue()


def curves(
    title: str, lines: Mapping[str, Sequence[Line]], marks: Mapping[str, Sequence[Line]], colours: Sequence[str]
) -> bytes:
    """Against tokens. Each name has a line for each of its runs, marks likewise, and its colour from `colours`."""
    with _chart(title, "tokens read") as (axes, svg):
        legend = {}
        for name, own in lines.items():
            colour = _COLOURS[colours.index(name) % len(_COLOURS)]
            for line in own:
                (legend[escape_control_characters(name)],) = axes.plot(
                    *map(_thinned, line), color=colour, linewidth=1.1, alpha=0.8
                )
            for line in marks.get(name, ()):
                axes.plot(*line, "o", color=colour, markersize=4, markeredgecolor="white", markeredgewidth=0.5)
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        _legend_below(axes.figure, legend)
    return svg.getvalue()


def scaling(title: str, points: Sequence[Point], budgets: Sequence[float], law: Law) -> bytes:
    """Loss against size at each budget: the runs, the fitted law, and a star at its best size."""
    sizes = np.geomspace(min(one.parameters for one in points) / 1.5, max(one.parameters for one in points) * 1.5)
    with _chart(title, "parameters", "held-out loss") as (axes, svg):
        for at, budget in enumerate(budgets):
            own = [one for one in points if min(budgets, key=lambda other: abs(other - one.flops)) == budget]
            axes.plot([one.parameters for one in own], [one.loss for one in own], "o", color=f"C{at}", markersize=4)
            axes.plot(sizes, law.loss(sizes, budget), color=f"C{at}", linewidth=1.1, label=f"{budget:g} FLOPs")
            if sizes[0] <= (best := law.best_size(budget)) <= sizes[-1]:
                axes.plot(best, law.loss(best, budget), "*", color=f"C{at}", markersize=12)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if sizes[-1] < 1000 * sizes[0] else (1,)))
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.legend()
    return svg.getvalue()


def _legend_below(figure: Figure, lines: Mapping[str, Any]) -> None:
    """The figure grows to hold it, since a sweep has more names than would fit among its curves."""
    columns = max(1, _LETTERS_ACROSS // (max(map(len, lines)) + 7))
    figure.set_figheight(_INCHES[1] + _INCHES_A_LINE * math.ceil(len(lines) / columns))
    figure.legend(lines.values(), lines.keys(), ncols=columns, loc="outside lower left", columnspacing=1)


def _thinned(values: Sequence[float]) -> np.ndarray:
    return np.array(
        [part.mean() for part in np.array_split(np.array(values, float), min(len(values), _MOST_POINTS) or 1)]
    )


@contextlib.contextmanager
def _chart(title: str, across: str, up: str = "") -> Iterator[tuple[Any, io.BytesIO]]:
    with matplotlib.rc_context(_STYLE):
        figure, svg = Figure(_INCHES, layout="constrained"), io.BytesIO()
        yield figure.add_subplot(title=escape_control_characters(title), xlabel=across, ylabel=up), svg
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": "blankverse"})
