"""Draws line plots and confusion matrices, with axes, as pictures."""

import io
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.results.text import printable
from jaxmetrics.writers.render.pictures import Picture

_DOTS_PER_INCH = 100
_MOST_LINES_IN_LEGEND = 10  # then the colours repeat
_MOST_MARKED_POINTS = 64
_MOST_CLASSES_WITH_COUNTS = 20
_MOST_NAMED_CLASSES = 60
_LONGEST_LABEL = 24
_PLAIN_TEXT = {"parse_math": False, "usetex": False}

_drawing = threading.Lock()  # writers have a thread each, and matplotlib shares its fonts


def line_plot(values: np.ndarray) -> Picture:
    """The values against their index along the last axis, with a line for each row."""
    rows = list(np.ndindex(values.shape[:-1]))
    marker = "." if values.shape[-1] <= _MOST_MARKED_POINTS else ""
    with _drawing:
        figure = _require("matplotlib.figure").Figure((7, 4.4))
        axes = figure.add_subplot(xlabel="index")
        colours = _require("matplotlib").colormaps["viridis"].resampled(len(rows))
        for number, row in enumerate(rows):
            colour = colours(number) if len(rows) > _MOST_LINES_IN_LEGEND else None
            label = "/".join(map(str, row))
            axes.plot(values[row], marker=marker, linewidth=1, color=colour, label=label)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        if len(rows) > _MOST_LINES_IN_LEGEND:
            scale = _require("matplotlib.cm").ScalarMappable(cmap=colours)
            scale.set_clim(-0.5, len(rows) - 0.5)
            figure.colorbar(scale, ax=axes, label="row", ticks=_ticks(True))
        elif len(rows) > 1:
            axes.legend(title="row", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return _picture(figure)


def confusion_matrix(counts: np.ndarray, labels: Sequence[str]) -> Picture:
    """A square of counts, with names and numbers as far as there is room for them."""
    classes, most = len(counts), float(np.max(counts, initial=0, where=np.isfinite(counts)))
    names = [_shortened(label) for label in labels] or [str(number) for number in range(classes)]
    has_counts = classes <= _MOST_CLASSES_WITH_COUNTS
    cell = max(0.5, 0.09 * len(_count(most)) + 0.15) if has_counts else 0.16
    side = float(np.clip(classes * cell, 3, 14 if has_counts else 10))
    with _drawing:
        figure = _require("matplotlib.figure").Figure((side, side))
        axes = figure.add_axes((0, 0, 1, 1), xlabel="predicted", ylabel="true")
        image = axes.imshow(counts, cmap="Blues", vmin=0, vmax=most or 1)
        scale, ticks = figure.add_axes((1.03, 0, 0.04, 1)), _ticks(counts.dtype.kind != "f")
        figure.colorbar(image, cax=scale, label="count", ticks=ticks)
        if classes <= _MOST_NAMED_CLASSES:
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if labels else {}
            axes.set_xticks(range(classes), names, **slant, **_PLAIN_TEXT)
            axes.set_yticks(range(classes), names, **_PLAIN_TEXT)
            axes.tick_params(labelsize=10 if has_counts else 7)
        for row, column in np.ndindex(counts.shape) if has_counts else ():
            count = counts[row, column].item()
            colour = "white" if count > 0.55 * most else "black" if count else "0.6"
            axes.text(column, row, _count(count), ha="center", va="center", color=colour)
        return _picture(figure)


def _ticks(are_whole: bool) -> Any:
    return _require("matplotlib.ticker").MaxNLocator(6, integer=are_whole, steps=[1, 2, 5, 10])


def _count(count: float) -> str:
    return f"{count:,.0f}" if float(count).is_integer() or count >= 100 else f"{count:.3g}"


def _shortened(label: str) -> str:
    """Cuts the middle, since names often differ only at one end."""
    text, half = printable(label), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _picture(figure: Any) -> Picture:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, bbox_inches="tight", facecolor="white")
    return Picture(np.array(_require("PIL.Image").open(png).convert("RGB")))


def _require(module: str) -> Any:
    return require(module, install="matplotlib", purpose="A line plot or a confusion matrix")
