"""The running state of one key, under both `MetricsLogger` and `logs`.

`log_value` appends numbers to `Accumulator.buffer` without taking a lock, which is what makes it
quick. So that list must never be replaced: a fold removes the items that it has copied, and leaves
any that another thread has appended since.
"""

import dataclasses
import math
import threading
import time
from typing import Any, NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.engine.first_nonfinite import FirstPlace
from jaxmetrics.loggers import metrics, reducers, windows
from jaxmetrics.loggers.blocks import Blocks
from jaxmetrics.loggers.device import Places, States
from jaxmetrics.loggers.formulas import Functions
from jaxmetrics.loggers.metrics import DeviceState, Throughput, canonical
from jaxmetrics.loggers.reducers import Part, Reducer, Skipped
from jaxmetrics.loggers.values import MOST_ELEMENTS, size_of
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.last import Last
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Counter, Max, Min, Sum
from jaxmetrics.stats.window import Window

_MOST_BUFFERED = 2048
_REDUCERS: dict[type, type[Reducer]] = {
    Sum: reducers.Sums,
    Counter: reducers.Counts,
    Min: reducers.Extremes,
    Max: reducers.Extremes,
    Mean: reducers.Means,
    Ema: reducers.Emas,
    Ratio: reducers.Ratios,
    metrics.Percentiles: windows.Ranks,
    metrics.Items: windows.Lists,
    DeviceState: States,
    metrics.Formula: Functions,
}


def reducer_for(key: str, metric: Metric) -> Reducer:
    """A reducer that works in NumPy if the metric has such a form, and else in JAX."""
    if metric.shape:
        return Blocks(key, metric)
    if isinstance(metric, DeviceState) and isinstance(metric.metric, FirstPlace):
        return Places(key, metric)
    if isinstance(metric, Last):
        metric = Window(1)
    if isinstance(metric, Window) and metric.reduce in (None, *windows.STATISTICS):
        return (windows.Windows if metric.reduce else windows.RawWindows)(key, metric)
    return _REDUCERS.get(type(metric), Blocks)(key, metric)


class Increment(NamedTuple):
    """Values that a parent has not seen yet, and how many more were not finite."""

    part: Part = None
    skipped: Skipped = 0

    def then(self, later: "Increment", reducer: Reducer) -> "Increment":
        return Increment(reducer.then(self.part, later.part), self.skipped + later.skipped)


NOTHING = Increment()


def any_skipped(count: Skipped) -> bool:
    return bool(count if isinstance(count, int) else count.any())


class Accumulator:
    """One key's values. Any thread may append numbers to `buffer`; all else needs the lock.

    Attributes:
        names: The keys that its results take up.
        held: The part from which the key's result is computed.
        skipped: Non-finite values since the last `clear`.
        unsent: The values that are not yet in a delta, or None in a logger that is never merged.
        gained: For a total, what it grew by since the last `clear`.
        is_updated: Whether `append` was called since the key was last emptied.
        spelling: The options of `log_value` that were checked last.
    """

    def __init__(self, key: str, metric: Metric, lock: threading.RLock) -> None:
        self.key, self.metric = key, metric
        self.reducer = reducer_for(key, canonical(metric))
        self.names = [] if isinstance(self.reducer, Places) else [key]
        self.capture: Any = self.reducer.capture
        self.lifetime = canonical(metric).lifetime
        self.is_total = isinstance(self.reducer, reducers.Sums)
        self.spelling: tuple[Any, ...] = ()
        self.buffer: list[Any] = []
        self.limit = _MOST_BUFFERED
        self.held: Part = None
        self.skipped: Skipped = 0
        self.unsent: Increment | None = None
        self.gained: float = 0
        self.is_updated = False
        self._elements = 0
        self._lock = lock

    def append(self, captured: Any) -> None:
        """Buffers what `capture` returned."""
        self.is_updated = True
        self.buffer.append(captured)
        if type(captured) not in (float, int):
            self._elements += size_of(captured)
        if len(self.buffer) >= self.limit or self._elements > MOST_ELEMENTS:
            self.make_room()

    def make_room(self) -> None:
        """Folds the buffer, except its newest arrays, which a device may still be computing."""
        with self._lock:
            has_arrays = self._elements > 0
            self.fold(len(self.buffer) // 2 if has_arrays else None)
            self._elements = sum(map(size_of, self.buffer)) if has_arrays else 0

    def fold(self, count: int | None = None) -> None:
        """Folds the oldest buffered ticks, by default all."""
        ticks = self.buffer[:count]
        if not ticks:
            return
        del self.buffer[: len(ticks)]
        self._elements = 0
        try:
            folded = self._folded(ticks)
        except KeyboardInterrupt:  # it may have been waiting for a device
            self.buffer[:0] = ticks
            raise
        self.absorb(*folded)

    def absorb(self, part: Part, skipped: Skipped) -> None:
        """Takes in values that came after all that it holds."""
        reducer, earlier, unsent = self.reducer, self.held, self.unsent
        self.held = reducer.then(earlier, part)
        self.skipped = self.skipped + skipped
        if unsent is not None:
            if reducer.is_snapshot:
                new = None
            else:
                new = self.held if unsent.part is earlier else reducer.then(unsent.part, part)
            if new is not None or any_skipped(skipped):
                self.unsent = Increment(new, unsent.skipped + skipped)
        if self.is_total and part is not None:
            self.gained += reducer.compute(part)
        # A fold copies all kept values, so folds grow rarer as those grow.
        self.limit = max(_MOST_BUFFERED, reducer.length(self.held))

    def report(self, into: Flat, end: float | None = None) -> None:
        """Adds the results of what was folded. `end` is the time, if the interval ends now."""
        self.reducer.report(self.held, into)
        if any_skipped(self.skipped):
            into[f"{keys.NONFINITE}/{self.key}"] = self.skipped

    def clear(self, now: float) -> None:
        """Starts a new interval."""
        self.skipped = self.gained = 0
        if not self.lifetime:
            self.held, self.is_updated = None, False

    def _folded(self, ticks: list[Any]) -> tuple[Part, Skipped]:
        return self.reducer.fold(ticks, self.held)


class RateAccumulator(Accumulator):
    """A sum with a clock, which began at `born` and whose interval began at `start`.

    Clocks are never stored: a restored logger measures only what it does next.
    """

    def __init__(
        self, key: str, metric: Metric, lock: threading.RLock, born: float, start: float
    ) -> None:
        super().__init__(key, metric, lock)
        self._born, self._start = born, start
        self._earlier: float = 0
        self._last: float | None = None
        if isinstance(metric, Throughput):
            self.names.append(f"{key}_throughput")

    def rate(self, end: float | None = None) -> float:
        """This interval's rate. An unfinished interval with no values yet gives the last one's."""
        if end is None and not self.gained and self._last is not None:
            return self._last
        return _per_second(self.gained, self._start, end)

    def report(self, into: Flat, end: float | None = None) -> None:
        super().report(into)
        overall, name = _per_second(self._earlier + self.gained, self._born, end), self.names[-1]
        if not isinstance(self.metric, Throughput):  # the rate takes the place of the sum
            into[name] = overall if self.lifetime else self.rate(time.perf_counter())
        elif self.metric.span == "interval":
            into[name] = self.rate(end)
        else:
            into[f"{name}/throughput_since_last_reduce"] = self.rate(end)
            into[f"{name}/throughput_since_last_restore"] = overall

    def clear(self, now: float) -> None:
        self._last, self._start = self.rate(now), now
        self._earlier += self.gained
        super().clear(now)


def _per_second(amount: float, start: float, end: float | None) -> float:
    seconds = (time.perf_counter() if end is None else end) - start
    return amount / seconds if seconds > 0 else math.nan


@dataclasses.dataclass
class Stopwatch:
    """The seconds of `log_time` blocks, on their way into a ratio with the units of a sum."""

    units_key: str
    seconds: float = 0.0  # not yet in the ratio
    units: float = 0  # of this interval's, those already in the ratio

    def settle(self, ratio: Accumulator, counted: Accumulator | None) -> None:
        """Adds the new units and seconds to the ratio. Units logged outside the block count too."""
        if counted is None or not counted.is_total:
            return
        counted.fold()
        if self.seconds or counted.gained != self.units:
            ratio.append((counted.gained - self.units, self.seconds))
            ratio.fold()
            self.seconds, self.units = 0, counted.gained
