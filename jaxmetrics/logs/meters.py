"""The running state of one declared key, in float64 on the host."""

import abc
import math
import threading
import time
from typing import Any

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.track import Track, per_second
from jaxmetrics.host.logged.values import Deferred, observe
from jaxmetrics.host.logged.windows import Numbers
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.last import Last
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Counter, Max, Min, Sum
from jaxmetrics.stats.window import Window

_STATISTICS = {Sum: "sum", Counter: "sum", Mean: "mean", Min: "min", Max: "max", Ratio: "ratio"}


class Meter(abc.ABC):
    """A put first captures for all of its meters and then adds, so a refused one changes none.

    Attributes:
        fed: Whether anything was added since the state was last cleared.
    """

    def __init__(self, key: str, lifetime: bool) -> None:
        self.key, self.lifetime, self.fed = key, lifetime, False

    @abc.abstractmethod
    def capture(self, value: Any) -> Any:
        """Checks a value, or a tuple if there are two sources, and returns what to add."""

    @abc.abstractmethod
    def add(self, entry: Any) -> None: ...

    @abc.abstractmethod
    def report(self, into: HostResults) -> None: ...

    @abc.abstractmethod
    def reset(self) -> None: ...


def host_settings(metric: Metric) -> Settings | None:
    """How the host computes a metric, if it can without a device."""
    clear = not metric.lifetime
    if metric.shape:
        return None
    if isinstance(metric, Ema):
        return Settings("ema", clear, ema_coeff=metric.coeff)
    if isinstance(metric, Last):
        return Settings("max", clear, window=1)
    if isinstance(metric, Window) and metric.reduce in (None, "mean", "sum", "min", "max"):
        return Settings(str(metric.reduce or "mean"), clear, window=metric.size)
    return Settings(_STATISTICS[type(metric)], clear) if type(metric) in _STATISTICS else None


class Tracked(Meter):
    """A statistic that `MetricsLogger` has too."""

    def __init__(self, key: str, settings: Settings) -> None:
        super().__init__(key, not settings.clear)
        self.track = Track(key, settings, threading.RLock())

    def capture(self, value: Any) -> Any:
        return self.track.reducer.capture(self.key, value)

    def add(self, entry: Any) -> None:
        self.fed = True
        self.track.append(entry)

    def report(self, into: HostResults) -> None:
        self.track.fold()
        self.track.report(into)

    def reset(self) -> None:
        self.track.fold()
        self.track.clear()
        self.fed &= self.lifetime


class Counted(Tracked):
    """A sum that refuses floats."""

    def capture(self, value: Any) -> Any:
        entry = super().capture(value)
        if type(entry) is not int:
            numbers = entry.array if isinstance(entry, Deferred) else np.asarray(entry)
            try:
                Counter().prepare(numbers)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Key {self.key!r} is a Counter: {error}") from None
        return entry


class _CountingNumbers(Numbers):
    seen = 0

    def fold(self, entries: list[Any], held: Any) -> tuple[Any, int]:
        new = observe(entries)
        self.seen += new.values.size
        return self.summed(new, held), new.skipped


class Values(Tracked):
    """The newest values themselves, and how many were lost before a reset."""

    def __init__(self, key: str, settings: Settings) -> None:
        super().__init__(key, settings)
        self.track.reducer = self._numbers = _CountingNumbers(settings)

    def report(self, into: HostResults) -> None:
        self.track.fold()
        values = np.array(() if self.track.held is None else self.track.held)
        into.values[self.key], into.kinds[self.key] = values, "series"
        self.track.report_skipped(into)
        if not self.lifetime and self._numbers.seen > values.size:
            into.values[keys.join(keys.DROPPED, self.key)] = self._numbers.seen - values.size

    def reset(self) -> None:
        super().reset()
        self._numbers.seen = 0


class Timed(Tracked):
    """A sum per second."""

    def __init__(self, key: str, lifetime: bool) -> None:
        super().__init__(key, Settings("sum", not lifetime))
        self._start = time.perf_counter()

    def report(self, into: HostResults) -> None:
        super().report(into)
        into.values[self.key] = per_second(into.values[self.key], time.perf_counter() - self._start)

    def reset(self) -> None:
        super().reset()
        if not self.lifetime:
            self._start = time.perf_counter()


class Smoothing(Tracked):
    """An EMA that is fed another meter's result at each report."""

    def __init__(self, inner: Meter, coeff: float) -> None:
        super().__init__(inner.key, Settings("ema", ema_coeff=Ema(coeff).coeff))
        self._inner = inner
        empty = HostResults()
        inner.report(empty)
        if inner.lifetime or not isinstance(empty.values.get(self.key), int | float):
            raise ValueError(
                f"Key {self.key!r} is Smoothed, which needs a metric that gives one number and "
                "has lifetime=False, such as Mean() or a Ratio."
            )

    def capture(self, value: Any) -> Any:
        return self._inner.capture(value)

    def add(self, entry: Any) -> None:
        self.fed = True
        self._inner.add(entry)

    def report(self, into: HostResults) -> None:
        if self._inner.fed:
            latest = HostResults()
            self._inner.report(latest)
            self._inner.reset()
            if not math.isnan(latest.values[self.key]):
                self.track.append(latest.values[self.key])
            self.track.absorb(None, latest.values.get(keys.join(keys.NONFINITE, self.key), 0))
        super().report(into)

    def reset(self) -> None:
        self._inner.reset()
        super().reset()
