"""Turns a run's logged points into those that are drawn: cut, smoothed, placed on x and thinned."""

import dataclasses

import numpy as np

from jaxmetrics.analysis.compare.bootstrap import Interval, check_interval
from jaxmetrics.analysis.load.run import NO_POINTS, LoadedRun
from jaxmetrics.runs.logs import Curve

Steps = tuple[float | None, float | None]

_FAR = 10  # times the largest of the later values
_OPENING_SHARE = 0.05  # of a curve's points


@dataclasses.dataclass(frozen=True)
class View:
    """How curves are shown. The fields are `plot_runs`' arguments."""

    x: str = "step"
    smooth: float = 0
    log: str = ""
    steps: Steps = (None, None)
    interval: Interval = "calibrated"

    def __post_init__(self) -> None:
        check_interval(self.interval)
        if not 0 <= self.smooth < 1:
            raise ValueError(
                "smooth is the weight of the past in a moving average, at least 0 and below 1, "
                f"such as 0.9, but got {self.smooth!r}."
            )
        if self.log not in ("", "x", "y", "xy", "yx"):
            raise ValueError(f"log names the axes, as 'x', 'y' or 'xy', but got {self.log!r}.")
        is_pair = isinstance(self.steps, tuple | list) and len(self.steps) == 2
        if not is_pair or any(isinstance(step, str) for step in self.steps):
            raise ValueError(
                "steps is the first and the last step to draw, such as (100, 5000) or (100, None), "
                f"but got {self.steps!r}."
            )

    @property
    def x_label(self) -> str:
        """The name of the x axis."""
        return "time (s)" if self.x == "time" else self.x

    def holds(self, step: int) -> bool:
        """Whether a step is among the chosen ones."""
        first, last = self.steps
        return (first is None or first <= step) and (last is None or step <= last)

    def cut(self, curve: Curve) -> Curve:
        """The part of a curve that lies in the chosen steps."""
        (first, last), (steps, values) = self.steps, curve
        start = None if first is None else np.searchsorted(steps, first)
        stop = None if last is None else np.searchsorted(steps, last, "right")
        return steps[start:stop], values[start:stop]

    def logged(self, run: LoadedRun, key: str) -> Curve:
        """A key's points in the chosen steps. A copy by `against=` has other steps, so is whole."""
        if key in run.log.curves:
            return self.cut(run.log.curves[key])
        return run.log.copies.get(key, NO_POINTS)

    def placed(self, run: LoadedRun, key: str, curve: Curve) -> Curve:
        """The points that have a place on x, in its order. Values may have leading axes."""
        x, values = curve
        if self.x != "step" and key not in run.log.copies:
            x = self._positions(run, x)
            order = np.argsort(x, kind="stable")[: np.isfinite(x).sum()]
            x, values = x[order], values[..., order]
        first = np.searchsorted(x, 0, "right") if "x" in self.log else 0
        return x[first:], values[..., first:]

    def curve(self, run: LoadedRun, key: str) -> Curve:
        """A run's points as they are drawn, before any thinning. There may be none."""
        steps, values = self.logged(run, key)
        return self.placed(run, key, (steps, self._smoothed(values.astype(float))))

    def stretches(self, x: np.ndarray, count: int) -> np.ndarray:
        """Cuts the x axis into equal stretches, and gives the index of each one's first point."""
        if len(x) <= count:
            return np.arange(len(x))
        x = np.log(x) if "x" in self.log else x
        edges = np.linspace(x[0], x[-1], count + 1)[1:-1]
        return np.unique([0, *np.searchsorted(x, edges).clip(max=len(x) - 1)])

    def points_to_keep(self, curve: Curve, most: int | None) -> np.ndarray | slice:
        """The indices of at most `most` points that look like the whole curve.

        Every hundredth point would lose a spike in the loss, which is the very thing that people
        look for. So both ends stay, and the lowest and the highest point of each stretch.
        """
        x, y = curve
        if most is None or len(x) <= most:
            return slice(None)
        starts = self.stretches(x, most // 2 - 1)
        sizes = np.diff(starts, append=len(x))
        y = np.where(np.isnan(y), np.inf, y)  # a gap in a band must stay a gap
        kept = [np.array([0, len(x) - 1])]
        for extreme in (np.minimum, np.maximum):
            reaching = np.flatnonzero(y == np.repeat(extreme.reduceat(y, starts), sizes))
            kept.append(reaching[np.searchsorted(reaching, starts)])
        return np.unique(np.concatenate(kept))

    def _positions(self, run: LoadedRun, steps: np.ndarray) -> np.ndarray:
        """The time, or the x key's value, at each step. It is NaN outside those that have one."""
        at, positions = run.log.times if self.x == "time" else run.log.curves.get(self.x, NO_POINTS)
        at, positions = at[np.isfinite(positions)], positions[np.isfinite(positions)]
        if not at.size:
            return np.full(len(steps), np.nan)
        start = positions.min() if self.x == "time" else 0
        return np.interp(steps, at, positions - start, left=np.nan, right=np.nan)

    def _smoothed(self, values: np.ndarray) -> np.ndarray:
        """A moving average that divides by the weight so far, so it starts at the first value."""
        if self.smooth and values.size:
            from scipy.signal import lfilter

            is_averaged = np.isfinite(values)
            is_averaged[: count_far_starts(values, later_size(values))] = False
            averaged = values[is_averaged]
            total, weight = lfilter([1], [1, -self.smooth], [averaged, np.ones_like(averaged)])
            # Rounding must not make a constant wobble, since the axis would magnify that.
            bounds = np.minimum.accumulate(averaged), np.maximum.accumulate(averaged)
            values[is_averaged] = np.clip(total / weight, *bounds)
        return values


def later_size(values: np.ndarray) -> float:
    """The largest finite size after a curve's first few points. A short curve is taken whole."""
    later = values[int(np.ceil(_OPENING_SHARE * len(values))) if len(values) >= 5 else 0 :]
    return float(np.abs(later).max(initial=0, where=np.isfinite(later)))


def count_far_starts(values: np.ndarray, size: float) -> int:
    """How many values at a curve's very start are far larger than `size`.

    A loss of 10,000 at the first step would flatten all the rest, and stay in a moving average for
    a long time. A spike that comes later is news, and never counts.
    """
    return int(np.argmin(np.isfinite(values) & (np.abs(values) > _FAR * size))) if size else 0
