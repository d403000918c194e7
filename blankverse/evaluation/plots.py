"""Charts, rendered as SVG."""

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
from blankverse.evaluation.studies.scaling import ScalingLaw, ScalingPoint

Line = tuple[Sequence[float], Sequence[float]]

SIGNATURE = r"<\?xml .*<dc:title>blankverse</dc:title>"
"""A pattern for the start of a chart's file, which shows that it may be overwritten."""

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "blankverse",
    "text.parse_math": False,  # A run's name may contain dollar signs.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_INCIDENT_STYLES = (("^", "#57606a", 0.0), ("x", "#cf222e", 1.0), ("<", "#8250df", 0.05))
"""The marker, the color and the height in the chart of restarts, skipped steps and rollbacks."""
_MAX_POINTS = 500
_SIZE_INCHES = (5.6, 3.4)
_LEGEND_CHARACTERS_PER_ROW = 78
_LEGEND_ROW_INCHES = 0.2
_COLORS = [matplotlib.colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
"""Matplotlib's usual ten colors, and then their tints."""


def plot_layers(title: str, metric: str, scores: Mapping[str, float]) -> bytes:
    """Plot a score against the layer. Scores that are not named by a layer's number become horizontal lines."""
    layers = {int(name): score for name, score in scores.items() if name.isdecimal()}
    with _chart(title, "layer (0 is the embeddings)", metric) as (axes, svg):
        axes.plot(list(layers), list(layers.values()), marker="o", label="one layer")
        for index, name in enumerate((name for name in scores if not name.isdecimal()), 1):
            axes.axhline(scores[name], color=f"C{index}", linestyle="--", label=name)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.legend()
    return svg.getvalue()


def plot_bars(title: str, values: Mapping[str, float]) -> bytes:
    with _chart(title, "") as (axes, svg):
        labels = list(map(escape_control_characters, values))
        axes.bar_label(axes.barh(range(len(values)), list(values.values()), tick_label=labels), fmt="%.2f", padding=3)
        axes.invert_yaxis()
        axes.grid(visible=False)
    return svg.getvalue()


def plot_curves(
    title: str,
    lines: Mapping[str, Sequence[Line]],
    markers: Mapping[str, Sequence[Line]],
    all_names: Sequence[str],
    boundaries: Mapping[str, Sequence[float]],
    incidents: Mapping[str, Sequence[float]],
) -> bytes:
    """Plot each name's runs against tokens. A name's index in `all_names` fixes its color across charts.

    `boundaries` has the tokens at which each name's phases end, and `incidents` those of each kind of incident.
    """
    with _chart(title, "tokens read") as (axes, svg):
        legend = {}
        for name, runs in lines.items():
            color = _COLORS[all_names.index(name) % len(_COLORS)]
            for line in runs:
                (handle,) = axes.plot(*map(_downsample, line), color=color, linewidth=1.1, alpha=0.8)
                legend[escape_control_characters(name)] = handle
            for line in markers.get(name, ()):
                axes.plot(*line, "o", color=color, markersize=4, markeredgecolor="white", markeredgewidth=0.5)
            for tokens in boundaries.get(name, ()):
                axes.axvline(tokens, color=color, linestyle=":", linewidth=1)
        for (kind, tokens_at), (marker, color, height) in zip(incidents.items(), _INCIDENT_STYLES, strict=False):
            if tokens_at:
                place = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                (legend[kind],) = axes.plot(tokens_at, [height] * len(tokens_at), marker, color=color, **place)
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        _add_legend_below(axes.figure, legend)
    return svg.getvalue()


def plot_layer_curves(title: str, layers: Mapping[str, Line]) -> bytes:
    """Plot a curve for each layer, on a logarithmic scale, in colors that run from the first layer to the last."""
    with _chart(title, "tokens read") as (axes, svg):
        legend = {}
        for index, (name, line) in enumerate(layers.items()):
            color = matplotlib.colormaps["turbo"](index / max(len(layers) - 1, 1))
            (legend[escape_control_characters(name)],) = axes.plot(*map(_downsample, line), color=color, linewidth=1)
        if any(value > 0 for _, values in layers.values() for value in values):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        _add_legend_below(axes.figure, legend)
    return svg.getvalue()


def plot_scaling(title: str, points: Sequence[ScalingPoint], budgets: Sequence[float], law: ScalingLaw) -> bytes:
    """Plot loss against size at each budget: the runs, the fitted law, and a star at the compute-optimal size."""
    parameters = [point.parameters for point in points]
    sizes = np.geomspace(min(parameters) / 1.5, max(parameters) * 1.5)
    with _chart(title, "parameters", "held-out loss") as (axes, svg):
        for index, budget in enumerate(budgets):
            color = f"C{index}"
            runs = [run for run in points if min(budgets, key=lambda other: abs(other - run.flops)) == budget]
            axes.plot([run.parameters for run in runs], [run.loss for run in runs], "o", color=color, markersize=4)
            axes.plot(sizes, law.loss(sizes, budget), color=color, linewidth=1.1, label=f"{budget:g} FLOPs")
            if sizes[0] <= (best := law.best_size(budget)) <= sizes[-1]:
                axes.plot(best, law.loss(best, budget), "*", color=color, markersize=12)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if sizes[-1] < 1000 * sizes[0] else (1,)))
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.legend()
    return svg.getvalue()


def _add_legend_below(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Make the figure taller to hold the legend, since a sweep has more names than fit among its curves."""
    columns = max(1, _LEGEND_CHARACTERS_PER_ROW // (max(map(len, handles)) + 7))
    figure.set_figheight(_SIZE_INCHES[1] + _LEGEND_ROW_INCHES * math.ceil(len(handles) / columns))
    figure.legend(handles.values(), handles.keys(), ncols=columns, loc="outside lower left", columnspacing=1)


def _downsample(values: Sequence[float]) -> np.ndarray:
    parts = np.array_split(np.array(values, float), min(len(values), _MAX_POINTS) or 1)
    return np.array([part.mean() for part in parts])


@contextlib.contextmanager
def _chart(title: str, xlabel: str, ylabel: str = "") -> Iterator[tuple[Any, io.BytesIO]]:
    """Yield axes to draw on, and the buffer that receives the SVG on exit."""
    with matplotlib.rc_context(_STYLE):
        figure, svg = Figure(_SIZE_INCHES, layout="constrained"), io.BytesIO()
        yield figure.add_subplot(title=escape_control_characters(title), xlabel=xlabel, ylabel=ylabel), svg
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": "blankverse"})
