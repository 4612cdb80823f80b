"""What all matplotlib pictures share: their size, colours, legend, texts and files."""

import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.analysis.compare.bootstrap import Band
from jaxmetrics.analysis.plot.layout import COLOURS
from jaxmetrics.results.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Out = str | os.PathLike[str] | None
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_PRINT_DPI = 300
_FEW_POINTS = 20  # so few are marked, and a single one would not show otherwise
_MOST_NOTES = 8
_BREAKS = re.compile(r"(\s+|(?<=/)|(?<=,)(?=[^\d\s]))")  # also between a key's or a name's parts
_DASHES = ("-", "--", ":", "-.")


def require_matplotlib() -> Any:
    """Matplotlib's module of figures, which needs no display."""
    return require("matplotlib.figure", install="matplotlib", purpose="Plotting")


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure, with its size in inches."""
    figure = require_matplotlib().Figure(figsize=(width, height), dpi=120, layout="constrained")
    figure.get_layout_engine().set(h_pad=0.08, w_pad=0.06)  # or a title touches the label above
    return figure


def wrapped(text: str, width: int) -> str:
    """Users' text in lines, without the control characters that an SVG file cannot hold."""
    wrapper = textwrap.TextWrapper(width)
    wrapper.wordsep_re = _BREAKS
    return wrapper.fill(printable(text))


def style(number: int) -> dict[str, Any]:
    """How the line of a group is drawn. A colour cycle that the user has set is kept."""
    from matplotlib import rcParams, rcParamsDefault

    cycle = rcParams["axes.prop_cycle"]
    is_set = cycle != rcParamsDefault["axes.prop_cycle"] and "color" in cycle.keys
    colours = cycle.by_key()["color"] if is_set else COLOURS
    dashes = _DASHES[number // len(colours) % len(_DASHES)]
    return {"color": colours[number % len(colours)], "linestyle": dashes, "linewidth": 1.6}


def marker(steps: np.ndarray) -> str:
    """The marker for a line with these points."""
    return "." if len(steps) <= _FEW_POINTS else ""


def draw_band(axes: "Axes", band: Band, style: dict[str, Any]) -> None:
    """Draws a group's line, and its interval behind it."""
    axes.plot(band.steps, band.middle, marker=marker(band.steps), zorder=3, **style)
    axes.fill_between(band.steps, band.low, band.high, color=style["color"], alpha=0.2, linewidth=0)


def label_steps(axes: "Axes", *, is_whole: bool) -> None:
    """Puts a few round numbers on the x axis, with large ones as 20k or 1.5M."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_whole))
    if axes.has_data() and np.abs(axes.dataLim.intervalx).max() >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def finish_axes(axes: "Axes", x_label: str, y_label: str, notes: Sequence[str]) -> None:
    """Labels a panel, and puts its notes below it, where they hide no data."""
    axes.set_xlabel(wrapped(x_label, 60), **LITERAL)
    axes.set_ylabel(wrapped(y_label, 32), **LITERAL)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if len(notes) > _MOST_NOTES:
        notes = [*notes[: _MOST_NOTES - 1], f"and {len(notes) - _MOST_NOTES + 1} more such notes"]
    if notes:
        text = "\n".join(wrapped(note, 64) for note in notes)
        place: dict[str, Any] = {"xycoords": axes.xaxis.label, "textcoords": "offset points"}
        font: dict[str, Any] = {"color": "darkred", "size": 7.5, "ha": "center", "va": "top"}
        axes.annotate(text, (0.5, 0), (0, -4), **place, **font, **LITERAL)
        figure: Any = axes.figure
        figure.set_figheight(figure.get_figheight() + _added_height(axes, text))


def _added_height(axes: "Axes", notes: str) -> float:
    """The inches that these notes need beyond the longest ones in their row of panels."""

    def row(other: "Axes") -> Any:
        return other.get_subplotspec().rowspan  # type: ignore[union-attr]

    others = [each for each in axes.figure.axes if each is not axes and row(each) == row(axes)]
    longest = max((len(t.get_text().splitlines()) for a in others for t in a.texts), default=0)
    return 0.13 * max(0, len(notes.splitlines()) - longest)


def add_legend(figure: "Figure", labels: Sequence[str], captions: Sequence[str]) -> None:
    """A legend under the panels, in as many columns as fit. The figure grows to hold it."""
    from matplotlib.lines import Line2D

    labels = [wrapped(label, 160) for label in labels]
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    column_width = 0.55 + 0.065 * longest
    figure.set_figwidth(width := max(figure.get_figwidth(), column_width + 0.005 * longest))
    rows = -(-len(labels) // int(width / column_width))
    # Labels are set afterwards, since matplotlib may hide one that starts with an underscore.
    legend = figure.legend(
        [Line2D([], [], **style(number)) for number in range(len(labels))],
        ["run"] * len(labels),
        loc="outside lower center",
        ncols=-(-len(labels) // rows),
        frameon=False,
        fontsize=9,
        handlelength=1.6,
        columnspacing=1.2,
        title="\n".join(wrapped(text, int(16 * width)) for text in captions if text) or None,
        title_fontsize=8,
    )
    legend.get_title().set(color="dimgrey", multialignment="center", **LITERAL)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def output_file(out: Out) -> Path | None:
    """The file that `out=` names, if any. Call it before the work, so that a mistake costs none."""
    if out is None:
        return None
    if "://" in os.fspath(out):
        raise ValueError(f"{out!r} is a URL, but pictures and pages are saved to local files.")
    if out == "-":
        raise ValueError("'-' is not a file. Give a name, such as curves.png.")
    return Path(out).expanduser()


def save(figure: "Figure", path: Path | None) -> None:
    """Writes the picture, if a file is named."""
    from matplotlib import rc_context

    if path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # publishers refuse Type 3 fonts
        figure.savefig(path, format=path.suffix[1:] or "png", dpi=_PRINT_DPI)
