"""Grids: panels that show values in colour, with a row for each layer and the steps along x."""

from typing import NamedTuple

import numpy as np

from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.results.layers import Layered

_WIDE = 20  # the ratio of the largest value to the smallest, past which colours are logarithmic


class Scale(NamedTuple):
    """The values at the two ends of the colours. If `low` is negative, 0 is white."""

    low: float
    high: float
    is_log: bool = False


class Grid(NamedTuple):
    """One run's values, with a column for each report, or for each stretch of a long run.

    Attributes:
        run: Whose values they are.
        rows: The label of each row, from the bottom.
        starts: The x of each column's first report.
        ends: The x of each column's last report.
        values: Shaped `[rows, columns]`, with NaN for no data.
        scale: How they become colours.
    """

    run: LoadedRun
    rows: list[str]
    starts: np.ndarray
    ends: np.ndarray
    values: np.ndarray
    scale: Scale

    def edges(self, view: View) -> np.ndarray:
        """The x between the columns, and on their outer sides."""
        gaps = self.starts[1:] - self.ends[:-1]
        before, after = gaps[[0, -1]] / 2 if gaps.size else (0.5, 0.5)
        first = max(self.starts[0] - before, self.starts[0] / 2 if "x" in view.log else -np.inf)
        return np.array([first, *(self.ends[:-1] + gaps / 2), self.ends[-1] + after])


def grid_of_layers(run: LoadedRun, quantity: Layered, view: View, columns: int) -> Grid | None:
    """A run's layers in at most so many columns, or None if it has no point on the x axis."""
    curves = [view.logged(run, key) for key in quantity.keys]
    steps = curves[0][0]
    if all(np.array_equal(steps, others) for others, _ in curves):
        values = np.array([each for _, each in curves], float)
    else:
        steps = np.unique(np.concatenate([at for at, _ in curves]))
        values = np.full((len(curves), len(steps)), np.nan)
        for row, (at, each) in zip(values, curves, strict=True):
            row[np.searchsorted(steps, at)] = each
    x, values = view.placed(run, quantity.keys[0], (steps, values))
    if not x.size:
        return None
    firsts = view.stretches(x, columns)
    lasts = np.append(firsts[1:], len(x)) - 1
    values = _most_notable(values, firsts)
    scale = _scale_of(values, is_share=quantity.name.endswith("/zeros"))
    return Grid(run, list(map(str, quantity.layers)), x[firsts], x[lasts], values, scale)


def _most_notable(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Each stretch's highest value, or its lowest where that is a dip. So both kinds remain."""
    low, high = (extreme.reduceat(values, firsts, axis=1) for extreme in (np.fmin, np.fmax))
    with np.errstate(invalid="ignore"):  # of infinities
        drop, rise, usual_spread = -np.diff(low), np.diff(high), (high - low)[:, :-1]
    high[:, 1:] = np.where((drop > rise) & (drop > usual_spread), low[:, 1:], high[:, 1:])
    return high


def _scale_of(values: np.ndarray, *, is_share: bool) -> Scale:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if low < 0:
        return Scale(-max(-low, high), max(-low, high))
    least_positive = float(finite.min(initial=np.inf, where=finite > 0))
    if high > _WIDE * least_positive and not is_share:
        # A layer that has gone to 0 gets the lowest colour, which no other value then has.
        return Scale(low or least_positive / 10, high, is_log=True)
    return Scale(low, high) if low < high else Scale(0, high or 1)
