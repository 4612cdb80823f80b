"""Boils a run's log down to one row of the status table."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics.analysis.load.loading import cause_of
from jaxmetrics.analysis.load.repeats import in_step_order
from jaxmetrics.analysis.load.roles import is_lower_better
from jaxmetrics.analysis.load.run import NO_POINTS, LoadedRun
from jaxmetrics.core.keys import NONFINITE, is_under
from jaxmetrics.results.diagnosis.rules import Finding
from jaxmetrics.results.diagnosis.run import Diagnosis
from jaxmetrics.results.layers import in_number_order
from jaxmetrics.runs.logs import (
    EARLIEST_DATE,
    Curve,
    Curves,
    Log,
    NonFinite,
    first_nonfinite,
    skipped_values,
)
from jaxmetrics.runs.outcomes import StoredOutcome

STATES = ("failed", "stalled", "interrupted", "open", "finished", "unknown")
WORRYING = STATES[:3]

_LEAST_SILENCE = 60  # seconds, before a run can be stalled
_USUAL_GAPS_OF_SILENCE = 10
_MOMENT = 0.1  # seconds; records that are closer are one report, or one burst of reports
_RECENT_MOMENTS = 100
_KEPT_MOMENTS = 3 * _RECENT_MOMENTS  # the earlier ones show which of the recent ones are late
_MOST_LATE = 10  # moments in a row behind the furthest step; more are a job that started again


class Status(NamedTuple):
    """One run's row, with the columns of `read_status`. `values` has each key's newest value."""

    run: LoadedRun
    state: str
    step: int | None
    steps_per_second: float
    silent_seconds: float
    problem: str
    values: dict[str, float]


class Progress:
    """The little that the status table needs of a log, however long that is."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._newest: Curves = {}  # each key's last point, or a count's last that is not 0
        self._values: dict[str, float] = {}
        self._nonfinite: NonFinite | None = None
        self._place: tuple[int, str] | None = None
        self._diagnosis = Diagnosis()
        self._finding: Finding | None = None  # the first, apart from non-finite values
        self._recent: Curve = NO_POINTS  # the step and the time of the last few moments
        self._speed, self._usual_gap = math.nan, 0.0

    def add(self, log: Log, findings: Sequence[Finding] | None = None) -> None:
        """Takes the records that follow those it already has, and their findings if known."""
        steps, times = log.times
        if not steps.size:
            return
        self._step = int(steps[-1])
        for key, (at, values) in log.curves.items():
            if not is_under(key, NONFINITE):
                self._newest[key] = at[-1:].copy(), values[-1:].copy()
            elif (last := np.flatnonzero(values > 0)[-1:]).size:
                self._newest[key] = at[last], values[last]
        self._values = {key: values.item() for key, (_, values) in self._newest.items()}
        found = [self._nonfinite, first_nonfinite(log.curves)]
        self._nonfinite = min(filter(None, found), default=None)
        if self._nonfinite:
            self._values |= {key: math.nan for key in self._newest if _is_lost(self._newest, key)}
        self._place = self._place or next(iter(log.first_nonfinite), None)
        if self._finding is None:
            if findings is None:
                curves = log.curves
                if not (steps[1:] > steps[:-1]).all():
                    curves = {key: in_step_order(curve) for key, curve in curves.items()}
                findings = self._diagnosis.add_curves(curves)
            self._finding = next((each for each in findings if each.kind != "nonfinite"), None)
        is_timed = np.isfinite(times)
        self._recent = _last_moments(
            np.append(self._recent[0], steps[is_timed]), np.append(self._recent[1], times[is_timed])
        )
        self._speed, self._usual_gap = _pace(*self._recent)

    def status(self, run: LoadedRun, outcome: StoredOutcome | None, now: float) -> Status:
        """The run's row at the time `now`."""
        state: str = "unknown" if outcome is None else outcome.state
        newest = self._recent[1].max(initial=0)
        if outcome is not None and state == "open":  # a restart is a sign of life
            newest = max(newest, outcome.time)
        silence = max(0.0, now - newest) if newest > EARLIEST_DATE else math.nan
        if state == "open" and silence > _longest_pause(self._usual_gap):
            state = "stalled"
        problems = [f"cannot be read: {cause_of(run.error)}"] if run.error else self._problems()
        if outcome is not None and outcome.error is not None:
            problems.append(f"failed with {str(outcome.error).splitlines()[0]}")
        problem = "; ".join(problems)
        return Status(run, state, self._step, self._speed, float(silence), problem, self._values)

    def _problems(self) -> list[str]:
        parts = []
        if self._nonfinite:
            parts.append(f"{self._nonfinite.key} was non-finite at step {self._nonfinite.step:,}")
        if self._place:
            step, place = self._place
            is_then = self._nonfinite and self._nonfinite.step == step
            parts.append(f"first non-finite tap{f' by step {step:,}' * (not is_then)}: {place}")
        if self._finding:
            is_later = self._nonfinite and self._nonfinite.step < self._finding.step
            parts.insert(len(parts) if is_later else 0, self._finding.text)
        return parts


def ranked(
    rows: Sequence[Status], keys: Sequence[str], lower_is_better: bool | None = None
) -> list[Status]:
    """The rows with a problem or a worrying state, and then the rest, with the leaders first.

    The first of the table's `keys` says who leads. Ties go by name, with `seed_2` before `seed_10`.
    """
    sign = -1 if keys and is_lower_better(keys[0], lower_is_better) else 1

    def place(row: Status) -> tuple[bool, bool, float, str]:
        value = row.values.get(keys[0], math.nan) if keys else math.nan
        rank = -sign * value if math.isfinite(value) else math.inf
        return not row.problem, row.state not in WORRYING, rank, in_number_order(row.run.name)

    return sorted(rows, key=place)


def summary(rows: Sequence[Status]) -> str:
    """The rows in one line, such as `48 runs: 1 failed, 47 open; 2 with a problem`."""
    counts = collections.Counter(row.state for row in rows)
    text = f"{len(rows):,} run{'s' * (len(rows) != 1)}"
    if set(counts) != {"unknown"}:
        text += ": " + ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
    if troubled := sum(bool(row.problem) for row in rows):
        text += f"; {troubled:,} with a problem"
    return text


def _is_lost(newest: Curves, key: str) -> bool:
    """Whether the key has had nothing but non-finite values since its last point."""
    (step,), _ = newest[key]
    return bool((skipped_values(newest, key)[0] > step).any())


def _last_moments(steps: np.ndarray, times: np.ndarray) -> Curve:
    """The last record of each recent moment, so that a burst of records is not taken for a pace."""
    ends = np.flatnonzero(np.diff(times // _MOMENT, append=np.inf))[-_KEPT_MOMENTS:]
    if len(ends) == 1 < len(steps):  # all the log so far is one moment, and has no other pace
        ends = np.array([0, ends[0]])
    return steps[ends], times[ends]


def _pace(steps: np.ndarray, times: np.ndarray) -> tuple[float, float]:
    """The steps per second, and the usual seconds between records. Restarts are left out."""
    gaps = np.diff(times[-_RECENT_MOMENTS:])
    usual = statistics.median(gaps[gaps > 0].tolist() or [0.0])
    recent = np.flatnonzero(~_is_late(steps))[-_RECENT_MOMENTS:]
    gains, gaps = np.diff(steps[recent]), np.diff(times[recent])
    is_training = (gains >= 0) & (gaps > 0) & (gaps <= _longest_pause(usual))
    if not is_training.any():
        return math.nan, usual
    return float(gains[is_training].sum() / gaps[is_training].sum()), usual


def _is_late(steps: np.ndarray) -> np.ndarray:
    """Marks records such as an evaluation's, which are written after training has gone on."""
    is_behind = steps < np.maximum.accumulate(steps)
    streaks = np.cumsum(~is_behind)
    return is_behind & (np.bincount(streaks, is_behind)[streaks] <= _MOST_LATE)


def _longest_pause(usual_gap: float) -> float:
    return max(_LEAST_SILENCE, _USUAL_GAPS_OF_SILENCE * usual_gap)
