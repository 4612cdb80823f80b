"""Gives each run of one task its score, and notes what would make that score misleading."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxmetrics.analysis.compare.bootstrap import Interval, check_interval
from jaxmetrics.analysis.load.roles import direction_text, is_lower_better
from jaxmetrics.analysis.load.run import NO_POINTS, LoadedRun
from jaxmetrics.analysis.load.selection import matching
from jaxmetrics.runs.logs import Curve, first_nonfinite, skipped_values

Normalize = Mapping[Any, Sequence[float]] | Sequence[float] | None

_NOTABLE_SHARE = 0.05  # of the steps; libraries that round a budget differently end a little apart


class Scored(NamedTuple):
    """One run. Its curve is normalized, finite, and ends where the scores are taken."""

    run: LoadedRun
    score: float
    curve: Curve
    curve_mean: float
    is_incomplete: bool
    has_nonfinite: bool
    starts_late: bool


class Scores(NamedTuple):
    """One group's runs, in a list for each task. A task that it never ran has an empty list."""

    tasks: list[list[Scored]]
    lower_is_better: bool  # of the scores, which `normalize` may have turned around
    interval: Interval

    @property
    def sign(self) -> int:
        """The factor that makes higher scores better."""
        return -1 if self.lower_is_better else 1

    @property
    def strata(self) -> list[np.ndarray]:
        """Each task's scores."""
        return [np.array([run.score for run in runs]) for runs in self.tasks]

    @property
    def runs(self) -> list[Scored]:
        """The runs of all tasks."""
        return [run for runs in self.tasks for run in runs]

    @property
    def incomplete(self) -> int:
        """The runs that stopped early or have no point to score, and the tasks with no run."""
        return sum(run.is_incomplete for run in self.runs) + sum(not runs for runs in self.tasks)

    @property
    def nonfinite(self) -> int:
        """The runs in which any key had a non-finite value."""
        return sum(run.has_nonfinite for run in self.runs)

    @property
    def is_whole(self) -> bool:
        """Whether every task has runs, and every run a score."""
        return all(self.tasks) and not any(math.isnan(run.score) for run in self.runs)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a curve becomes a score. The fields are `compare`'s arguments."""

    score: Literal["last", "best"]
    last: float
    until: int | None
    normalize: Normalize
    lower_is_better: bool | None = None
    interval: Interval = "calibrated"

    def __post_init__(self) -> None:
        check_interval(self.interval)
        if self.score not in ("last", "best"):
            raise ValueError(f"score is 'last' or 'best', but got {self.score!r}.")
        if not 0 < self.last <= 1:
            raise ValueError(
                f"last is a share of the steps, above 0 and at most 1, but got {self.last!r}."
            )
        if self.until is not None and not math.isfinite(self.until):
            raise ValueError(f"until is a step, but got {self.until!r}.")

    def window(self, runs: Sequence[LoadedRun]) -> tuple[float, int]:
        """The steps at which one task's runs are scored: after the first, up to the second."""
        end = int(max(run.last_step for run in runs) if self.until is None else self.until)
        if self.score == "best" or self.last == 1 or end <= 0:
            return -math.inf, end
        return math.floor(end * (1 - Fraction(str(self.last)))), end

    def is_lower_better(self, key: str, tasks: Iterable[Hashable]) -> bool:
        """Whether lower scores are better. A falling pair has made higher better already."""
        is_turned = any(low > high for low, high in map(self._range, tasks))
        return is_lower_better(key, self.lower_is_better) and not is_turned

    def direction(self, key: str, scores: Scores) -> str:
        """What was scored, and which way is better, such as `best loss: lower is better`."""
        words = ["best"] * (self.score == "best") + ["normalized"] * (self.normalize is not None)
        return direction_text(" ".join([*words, key]), scores.lower_is_better)

    def score_task(
        self, runs: Sequence[LoadedRun], key: str, task: Hashable, lower_is_better: bool
    ) -> list[Scored]:
        """Scores all the runs of one task, of every group, since each is judged by the others."""
        (start, end), (low, high) = self.window(runs), self._range(task)
        logged = [run.log.curves.get(key, NO_POINTS) for run in runs]
        furthest = min(end, max(steps.max(initial=0) for steps, _ in logged))
        curves = [(x[x <= end], (y[x <= end] - low) / (high - low)) for x, y in logged]
        finite = [(x[np.isfinite(y)], y[np.isfinite(y)]) for x, y in curves]
        best, worst = (np.minimum, np.maximum) if lower_is_better else (np.maximum, np.minimum)
        floor = _worst_so_far(finite, worst)
        scored = []
        for run, (all_steps, _), curve, drawn in zip(runs, logged, curves, finite, strict=True):
            skipped = skipped_values(run.log.curves, key)[0]
            final = curve[1][curve[0] > start]
            if not final.size:
                score = math.nan
            elif self.score == "best":  # a later divergence does not undo a good checkpoint
                score = best.reduce(final)
            else:
                has_diverged = _diverged(curve, skipped[skipped <= end])
                score = final.mean() if np.isfinite(final).all() and not has_diverged else math.nan
            curve_mean, missing = _curve_mean(drawn, floor)
            nonfinite = first_nonfinite(run.log.curves)
            scored.append(
                Scored(
                    run,
                    score if math.isfinite(score) else math.nan,
                    drawn,
                    curve_mean,
                    is_incomplete=not final.size or _stopped_early(all_steps, furthest),
                    has_nonfinite=nonfinite is not None and nonfinite.step <= end,
                    starts_late=missing > _NOTABLE_SHARE,
                )
            )
        return scored

    def _range(self, task: Hashable) -> tuple[float, float]:
        """The scores of a task that become 0 and 1."""
        pair: Any = (0, 1) if self.normalize is None else self.normalize
        if isinstance(pair, Mapping):
            if task is None:
                raise ValueError(
                    "normalize maps tasks to scores, so it needs task. Or give one pair."
                )
            if not (found := matching(task, pair)):
                raise KeyError(f"normalize has no (low, high) scores for the task {task!r}.")
            pair = pair[found[0]]
        try:
            low, high = map(float, pair)
        except (TypeError, ValueError):
            low = high = math.nan
        if low == high or not math.isfinite(high - low):
            raise ValueError(f"normalize needs two different finite scores, but got {pair!r}.")
        return low, high


def _worst_so_far(curves: Sequence[Curve], worst: np.ufunc) -> Curve:
    """The worst value that any curve has had by each step, as far as the last one's start."""
    latest = max((steps[0] for steps, _ in curves if steps.size), default=0)
    early = [(steps[steps < latest], values[steps < latest]) for steps, values in curves]
    steps, values = map(np.concatenate, zip(*early, strict=True))
    order = np.argsort(steps)
    return steps[order], worst.accumulate(values[order])


def _curve_mean(curve: Curve, floor: Curve) -> tuple[float, float]:
    """A curve's mean height, and the share of its steps that are missing from the start.

    A log that starts late lacks the steps at which the run was still bad, which would flatter it.
    So those steps count as the worst value that the task's other runs logged there.
    """
    steps, values = curve
    if not steps.size:
        return math.nan, 0
    gaps = np.diff(steps)
    weights = np.concatenate([gaps[:1] if gaps.size else [1], gaps])
    earlier = np.searchsorted(floor[0], steps[0] - weights[0], "right")
    if not earlier:
        return float(values @ weights / weights.sum()), 0
    missing = steps[0] - floor[0][0]
    values, weights = np.append(values, floor[1][earlier - 1]), np.append(weights, missing)
    return float(values @ weights / weights.sum()), (missing - weights[0]) / weights.sum()


def _diverged(curve: Curve, skipped: np.ndarray) -> bool:
    """Whether a key has had only non-finite values since its last new point.

    A `Window` that gets only non-finite values repeats its last result. So a repeated last point
    does not count as new.
    """
    steps, values = curve
    is_stale = len(values) > 1 and values[-1] == values[-2]
    return bool((skipped >= steps[-1] if is_stale else skipped > steps[-1]).any())


def _stopped_early(steps: np.ndarray, furthest: int) -> bool:
    """Whether a curve ends well before the furthest one, though another point was due."""
    missing = furthest - steps[-1]
    return bool(missing > _NOTABLE_SHARE * furthest and missing >= np.diff(steps).max(initial=0))
