"""The metrics that need a clock or a carry, and so exist only here, with their accumulators."""

import dataclasses
import math
import threading
import time
from typing import Any

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.keys import Key
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform, resolve
from jaxmetrics.loggers.accumulator import Accumulator, RateAccumulator
from jaxmetrics.loggers.metrics import HostMetric, canonical
from jaxmetrics.loggers.reducers import Part, Skipped
from jaxmetrics.loggers.values import as_float64, capture_numbers, shape_of
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.simple import Sum
from jaxmetrics.stats.wrappers import check_transform


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rate(HostMetric):
    """The sum of a named value per second since the last `reset`, such as frames per second.

    Attributes:
        source: The value's name, relative to the dict in which this is declared.
        lifetime: Measure from `add_metrics` on instead.
    """

    source: Key
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)

    sources = property(lambda self: (self.source,))

    def _kept_as(self) -> Metric:
        return Sum(lifetime=self.lifetime)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodic(HostMetric):
    """A metric of the returns of finished episodes. An episode in progress survives `reset`.

    The two values are numbers, or arrays of one shape with an element for each environment.

    Attributes:
        reward: The name of the value to sum over each episode.
        done: The name of the value that is non-zero on an episode's last step.
        over: How to aggregate the returns.
        transform: A function applied to each reward.
    """

    reward: Key
    done: Key
    _: dataclasses.KW_ONLY
    over: Metric = dataclasses.field(default_factory=Mean)
    transform: Transform | None = None
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)
    lifetime: bool = dataclasses.field(default=False, init=False)

    sources = property(lambda self: (self.reward, self.done))

    def _kept_as(self) -> Metric:
        return canonical(self.over)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Smoothed(HostMetric):
    """An EMA of another metric's results, with one step at each `summarize` that has new data.

    >>> from jaxmetrics import logs
    >>> log = logs.getLogger("smoothed")
    >>> log.add_metrics({"loss": logs.Smoothed(jm.Mean(), 0.25)})
    >>> for losses in ([2, 6], [8]):
    ...     log.put(loss=losses)
    ...     print(log.summarize())
    {'loss': 4.0}
    {'loss': 5.0}

    Attributes:
        metric: Gives one number, and starts afresh after each `summarize`.
        coeff: The weight of the newest result.
    """

    metric: Metric
    coeff: float
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)
    lifetime: bool = dataclasses.field(default=True, init=False)

    sources = property(lambda self: resolve(self.metric).sources)
    transform = property(lambda self: resolve(self.metric).transform)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.metric, Metric):
            raise TypeError(f"Smoothed got metric={self.metric!r}. Pass one such as Mean().")

    def _kept_as(self) -> Metric:
        return Ema(self.coeff)


def accumulator_for(key: str, metric: Metric, lock: threading.RLock) -> Accumulator:
    if isinstance(metric, Rate):
        now = time.perf_counter()
        return RateAccumulator(key, metric, lock, now, now)
    if isinstance(metric, Episodic):
        return _Returns(key, metric, lock)
    if isinstance(metric, Smoothed):
        return _Smoothing(key, metric, lock)
    return Accumulator(key, metric, lock)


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
        reward, done = map(shape_of, step)
        if reward != done or self._shape not in (None, reward):
            earlier = "" if self._shape is None else f", after steps of shape {self._shape}"
            raise ValueError(
                f"Key {self.key!r} got a reward of shape {reward} and a done flag of shape {done}"
                f"{earlier}. Give both one element for each environment, at every step."
            )
        return step

    def append(self, captured: Any) -> None:
        self._shape = shape_of(captured[0])
        super().append(captured)

    def _folded(self, ticks: list[Any]) -> tuple[Part, Skipped]:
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


def _takes_plain_floats(metric: object) -> bool:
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

    def __init__(self, key: str, metric: Smoothed, lock: threading.RLock) -> None:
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
