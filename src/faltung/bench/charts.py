"""Charts, drawn by matplotlib. It is optional, and loads only when a chart is asked for."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from faltung.bench.errors import BenchError, UsageError

# Ours is the strong one. The others stay apart for colour-blind readers too.
_COLOURS = ("#0b5cad", "#e69f00", "#8c8c8c", "#56b4e9", "#009e73", "#cc79a7")
_WIDTH, _MARGIN, _BAR, _GAP, _TALLEST = 9.0, 1.1, 0.09, 0.11, 200.0  # In inches.
_CURVES_HEIGHT = 4.5


class Panel(NamedTuple):
    title: str
    unit: str
    rows: Sequence[tuple[str, Mapping[str, float]]]  # A label, and a value for each series.


class Curves(NamedTuple):
    title: str
    unit: str
    threads: Sequence[int]
    series: Mapping[str, Sequence[float]]


def check_plot(path: Path) -> None:
    """Fail now, rather than after minutes of timing."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot is {path}; expected a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"--plot is {path}, but there is no folder {path.parent}")


def draw(panels: Sequence[Panel], path: Path) -> None:
    """One panel below the other. A series keeps its colour throughout."""
    from matplotlib.figure import Figure

    colours = _colours(name for panel in panels for name in _series(panel))
    heights = [len(panel.rows) * (_BAR * len(_series(panel)) + _GAP) for panel in panels]
    height = min(sum(heights) + _MARGIN * len(panels), _TALLEST)
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for panel, axes in zip(panels, grid.flat, strict=True):
        _draw_panel(panel, axes, colours)
    _save(figure, path)


def draw_curves(panels: Sequence[Curves], path: Path) -> None:
    """Against the threads, beside the line on which doubling them doubles the speed."""
    from matplotlib.figure import Figure

    colours = _colours(name for panel in panels for name in panel.series)
    figure = Figure(figsize=(_WIDTH, _CURVES_HEIGHT * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False)
    for (title, unit, threads, series), axes in zip(panels, grid.flat, strict=True):
        for name, values in series.items():
            axes.plot(threads, values, "o-", label=name, color=colours[name])
        axes.plot(threads, [n / threads[0] for n in threads], ":", label="ideal", color="black")
        axes.set(xticks=threads, xlabel="threads", ylabel=unit, ylim=(0, None))
        axes.grid(alpha=0.3)
        _frame(axes, title, has_legend=True)
    _save(figure, path)


def _colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(_COLOURS), strict=False))


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None


def _series(panel: Panel) -> list[str]:
    return list(dict.fromkeys(name for _, values in panel.rows for name in values))


def _draw_panel(panel: Panel, axes: Any, colours: Mapping[str, str]) -> None:
    series = _series(panel)
    thickness = 0.78 / len(series)
    for place, name in enumerate(series):
        offset = (place - (len(series) - 1) / 2) * thickness
        positions = [row + offset for row in range(len(panel.rows))]
        lengths = [values.get(name, 0) for _, values in panel.rows]
        axes.barh(positions, lengths, thickness, label=name, color=colours[name])
    labels = [label for label, _ in panel.rows]
    axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.set_xlabel(panel.unit)
    axes.grid(axis="x", alpha=0.3)
    _frame(axes, panel.title, has_legend=len(series) > 1)


def _frame(axes: Any, title: str, has_legend: bool) -> None:
    axes.set_title(title, loc="left", fontsize=9, parse_math=False, wrap=True)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if has_legend:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
