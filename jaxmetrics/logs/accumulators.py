"""The accumulators behind `Episodic` and `Smoothed`."""

import math
import threading
import time
from typing import Any

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import resolve
from jaxmetrics.loggers.accumulator import Accumulator
from jaxmetrics.loggers.metrics import HostMetric
from jaxmetrics.loggers.rates import RateAccumulator
from jaxmetrics.loggers.reducers import Part
from jaxmetrics.loggers.values import Deferred, as_float64, capture_numbers
from jaxmetrics.logs.declarations import Episodic, Rate, Smoothed
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats.wrappers import check_transform


def accumulator_for(key: str, metric: Metric, lock: threading.RLock) -> Accumulator:
    if isinstance(metric, Rate):
        now = time.perf_counter()
        return RateAccumulator(key, metric, lock, now, now)
    if isinstance(metric, Episodic):
        return _Returns(key, metric, lock)
    return (_Smoothing if isinstance(metric, Smoothed) else Accumulator)(key, metric, lock)


class _Returns(Accumulator):
    """Buffers steps, and folds the returns of the episodes that they end."""

    def __init__(self, key: str, metric: Episodic, lock: threading.RLock) -> None:
        if not _takes_plain_floats(metric.over):
            raise TypeError(
                f"Key {key!r} got over={metric.over!r}. Pass a metric of plain floats, such as "
                "Mean() or Window(100)."
            )
        check_transform(metric, metric.transform)
        super().__init__(key, metric, lock)
        self.capture = self._capture_step
        self._shape: tuple[int, ...] | None = None
        self._carry = np.zeros((2, 1))  # each environment's running sum, and its finite steps

    def _capture_step(self, *values: Any) -> Any:
        step = [capture_numbers(self.key, side) for side in values]
        reward, done = map(_shape_of, step)
        if reward != done or self._shape not in (None, reward):
            earlier = "" if self._shape is None else f", after steps of shape {self._shape}"
            raise ValueError(
                f"Key {self.key!r} got a reward of shape {reward} and a done flag of shape {done}"
                f"{earlier}. Give both one element for each environment, at every step."
            )
        return step

    def append(self, captured: Any) -> None:
        self._shape = _shape_of(captured[0])
        super().append(captured)

    def _folded(self, ticks: list[Any]) -> tuple[Part, Any]:
        steps = np.array([[as_float64(side) for side in step] for step in ticks])
        reward, done = steps.reshape(len(ticks), 2, -1).swapaxes(0, 1)
        done, finite = done != 0, np.isfinite(reward)
        envs = np.broadcast_to(np.arange(done.shape[1]), done.shape)
        episode = np.cumsum(done, axis=0) - done

        sums = np.zeros((2, len(ticks) + 1, done.shape[1]))
        sums[:, 0] = self._carry
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(sums[0], (episode, envs), np.where(finite, reward, 0))
        np.add.at(sums[1], (episode, envs), finite)

        returns, finite_steps = sums[:, episode, envs]
        ended = done & (finite_steps > 0)
        ends = np.flatnonzero(ended.any(axis=1))
        finished = [self.reducer.capture(returns[step, ended[step]]) for step in ends]
        part, skipped = super()._folded(finished) if finished else (None, 0)
        self._carry = sums[:, done.sum(axis=0), envs[0]]
        return part, skipped + int(np.count_nonzero(~finite))


def _shape_of(captured: Any) -> tuple[int, ...]:
    return captured.array.shape if isinstance(captured, Deferred) else ()


def _takes_plain_floats(metric: Any) -> bool:
    if not isinstance(metric, Metric) or isinstance(metric, HostMetric):
        return False
    if metric.shape or resolve(metric).sources:
        return False
    try:
        resolve(metric).prepare(np.zeros(1, np.float32))
    except TypeError:
        return False
    return True


class _Smoothing(Accumulator):
    """An EMA that takes in another accumulator's result at each report."""

    def __init__(self, key: str, metric: Any, lock: threading.RLock) -> None:
        super().__init__(key, metric, lock)
        self._inner = accumulator_for(key, metric.metric, lock)
        self.capture = self._inner.capture
        empty: Flat = {}
        self._inner.report(empty)
        if self._inner.lifetime or not isinstance(empty.get(key), int | float):
            raise ValueError(
                f"Key {key!r} is Smoothed, which needs a metric that gives one number and has "
                "lifetime=False, such as Mean() or a Ratio."
            )

    def append(self, captured: Any) -> None:
        self.is_updated = True
        self._inner.append(captured)

    def fold(self, count: int | None = None) -> None:
        self._inner.fold()

    def report(self, into: Flat, end: float | None = None) -> None:
        if self._inner.is_updated:
            latest: Flat = {}
            self._inner.report(latest)
            self._inner.clear(time.perf_counter())
            if not math.isnan(latest[self.key]):
                self.absorb(*self._folded([latest[self.key]]))
            self.absorb(None, latest.get(keys.join(keys.NONFINITE, self.key), 0))
        super().report(into)

    def clear(self, now: float) -> None:
        self._inner.clear(now)
        super().clear(now)
