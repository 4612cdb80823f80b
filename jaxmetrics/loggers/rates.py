"""Sums per second. Clocks are never stored: a restored logger measures only what it does next."""

import dataclasses
import math
import threading
import time

from jaxmetrics.core.metric import Metric
from jaxmetrics.loggers.accumulator import Accumulator
from jaxmetrics.loggers.metrics import Throughput
from jaxmetrics.results.kinds import Flat


class RateAccumulator(Accumulator):
    """A sum with a clock, which began at `born` and whose interval began at `start`."""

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
