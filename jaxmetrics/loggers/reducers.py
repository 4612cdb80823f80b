"""Runs the catalogue's metrics on NumPy float64, over parts that are plain data.

A part sums up some values, and None stands for no values. Parts are never changed in place, so
loggers, results and states can share them.
"""

import abc
import functools
import math
from typing import Any

import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Total
from jaxmetrics.core.mean import Mean, Quotient
from jaxmetrics.loggers.values import (
    Deferred,
    Finite,
    as_float64,
    capture_numbers,
    extremes,
    integer_total,
    observe,
    skipped_earlier,
)
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats import ema
from jaxmetrics.stats.ratio import paired

Part = Any

_MEAN = Mean()


class Reducer(abc.ABC):
    """What one key does with its values, for one kind of metric."""

    # A snapshot covers all of its logger's values, so it replaces an older one and never adds.
    is_snapshot = False
    weighs = False

    def __init__(self, key: str, metric: Any) -> None:
        self.key, self.metric = key, metric

    def capture(self, value: Any, /) -> Any:
        """Checks one tick, which has a value for each source, and returns what to buffer."""
        return capture_numbers(self.key, value, self.weighs)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, Any]:
        """The part for new ticks, and how many values were not finite."""
        new = observe(buffered)
        return (self.summed(new, held) if new.values.size else None), new.skipped

    def then(self, earlier: Part, later: Part) -> Part:
        """Joins parts that followed each other."""
        if earlier is None or later is None:
            return later if earlier is None else earlier
        return later if self.is_snapshot else self._then(earlier, later)

    def pool(self, parts: list[Part]) -> Part:
        """Joins the parts of workers that ran side by side."""
        present = [part for part in parts if part is not None]
        return self._pool(present) if present else None

    def report(self, part: Part, into: Flat) -> None:
        """Adds the key's results."""
        into[self.key] = math.nan if part is None else self.value(part)

    def length(self, part: Part) -> int:
        """How many values a part keeps one by one."""
        return 0

    def encode(self, part: Part, /) -> Any:
        """The part as it is stored in a state."""
        return list(part)

    def decode(self, stored: Any, /) -> Part:
        return tuple(stored)

    def value(self, part: Part) -> Any:
        raise NotImplementedError

    def summed(self, new: Finite, held: Part) -> Part:
        raise NotImplementedError

    @abc.abstractmethod
    def _then(self, earlier: Part, later: Part) -> Part: ...

    def _pool(self, parts: list[Part]) -> Part:
        return functools.reduce(self._then, parts)


@np.errstate(all="ignore")  # an overflow reads as infinite
def _total(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.add.reduce(values) if weights is None else values.dot(weights))


def _words(sums: Quotient) -> tuple[float, float, float, float]:
    return sums.total.high, sums.total.low, sums.weight.high, sums.weight.low


def _quotient(part: Part) -> Quotient:
    return Quotient(Total(part[0], part[1]), Total(part[2], part[3]))


class Sums(Reducer):
    """`(integers,)`, or `(integers, high, low)` once there has been a float."""

    weighs = True

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, int]:
        part, skipped = super().fold(buffered, held)
        exact = None if part is None else integer_total(buffered)
        return (part if exact is None else (exact,)), skipped

    def report(self, part: Part, into: Flat) -> None:
        into[self.key] = 0 if part is None else self.value(part)

    def value(self, part: Part) -> float:
        return part[0] if len(part) == 1 else part[0] + (part[1] + part[2])

    def summed(self, new: Finite, held: Part) -> Part:
        return 0, _total(new.values, new.weights), 0.0

    def _then(self, earlier: Part, later: Part) -> Part:
        floats = earlier[1:] or later[1:]
        if earlier[1:] and later[1:]:
            total = Total(*earlier[1:]) + Total(*later[1:])
            floats = total.high, total.low
        return earlier[0] + later[0], *floats


class Counts(Sums):
    """Sums that refuse what a `Counter` does."""

    weighs = False

    def capture(self, value: Any, /) -> Any:
        captured = super().capture(value)
        if type(captured) is not int:
            numbers = captured.array if isinstance(captured, Deferred) else np.asarray(captured)
            try:
                self.metric.prepare(numbers)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Key {self.key!r} is a Counter: {error}") from None
        return captured


class Extremes(Reducer):
    """`(state,)` of `Min` or `Max`."""

    def value(self, part: Part) -> float:
        return float(self.metric.compute(part[0]))

    def summed(self, new: Finite, held: Part) -> Part:
        return (float(self.metric.measure(Batch(new.values, np.True_, None))),)

    def _then(self, earlier: Part, later: Part) -> Part:
        return (float(self.metric.merge(earlier[0], later[0])),)


class Means(Reducer):
    """The four words of a quotient, then the lowest and the highest value.

    Keeping the result between those two makes a constant read back without rounding.
    """

    weighs = True

    def value(self, part: Part) -> float:
        total, weight, lowest, highest = part[0] + part[1], part[2] + part[3], part[4], part[5]
        if not (weight and math.isfinite(total + weight)):
            return float(_MEAN.compute(_quotient(part)))
        mean = total / weight
        return lowest if mean < lowest else highest if mean > highest else mean

    def summed(self, new: Finite, held: Part) -> Part:
        values, _, _, weights, bounds = new
        lowest, highest = bounds or extremes(values)
        if weights is not None:
            return _total(values, weights), 0.0, _total(weights), 0.0, lowest, highest
        is_small = lowest > -1e280 and highest < 1e280  # `errstate` costs as much as the sum
        total = float(np.add.reduce(values)) if is_small else _total(values)
        return total, 0.0, float(len(values)), 0.0, lowest, highest

    def _then(self, earlier: Part, later: Part) -> Part:
        sums = _MEAN.merge(_quotient(earlier), _quotient(later))
        return *_words(sums), min(earlier[4], later[4]), max(earlier[5], later[5])


class Emas(Means):
    """The fields of a mean, then how many workers' averages were pooled in it."""

    is_snapshot = True

    def summed(self, new: Finite, held: Part) -> Part:
        ticks = None if new.ticks is None else np.unique(new.ticks, return_inverse=True)[1]
        count = new.values.size if ticks is None else int(ticks[-1]) + 1
        gains, weight, keep, lose = _gains(self.metric.coeff, count, held is not None)
        if ticks is not None:  # an array is one tick, as on the device
            with np.errstate(all="ignore"):
                gains = gains[ticks] * (1 if new.weights is None else new.weights)
            weight = _total(gains)
        total = _total(new.values, gains)
        lowest, highest = new.bounds or extremes(new.values)
        if held is None:
            return total, 0.0, weight, 0.0, lowest, highest, 1
        workers = held[6]  # after a merge, a new value stands for a tick of every worker
        total, weight = workers * total, workers * weight
        sums = total + keep * (held[0] + held[1]), 0.0, weight + keep * (held[2] + held[3]), 0.0
        if lose < 0.1 or not math.isfinite(sums[0] + sums[2]):  # else rounding fades as it comes
            added = _quotient((total, 0.0, weight, 0.0))
            sums = _words(ema.decayed(_quotient(held), keep, lose).plus(added))
        return *sums, min(lowest, held[4]), max(highest, held[5]), workers

    def _then(self, earlier: Part, later: Part) -> Part:
        return *super()._then(earlier, later), earlier[6] + later[6]


@functools.lru_cache(maxsize=64)
@np.errstate(all="ignore")  # the oldest weights underflow
def _gains(coeff: float, ticks: int, started: bool) -> tuple[np.ndarray, float, float, float]:
    gains, keep, lose = ema.gains(coeff, np.ones(ticks, bool), started, np.float64())
    return gains, _total(gains), float(keep), float(lose)


class Ratios(Reducer):
    """The four words of a quotient. Values come in pairs, which are skipped as a whole."""

    def capture(self, *values: Any) -> Any:
        return tuple(capture_numbers(self.key, side) for side in values)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, int]:
        try:
            pairs, earlier = np.array(buffered, np.float64).T, 0
        except (TypeError, OverflowError):
            earlier = sum(map(skipped_earlier, buffered))
            with np.errstate(all="ignore"):
                ticks = [paired([*map(as_float64, tick)]) for tick in buffered]
            pairs = np.concatenate([np.reshape(tick, (2, -1)) for tick in ticks], axis=1)
        finite = np.isfinite(pairs).all(axis=0)
        above, below = map(_total, pairs[:, finite])
        return (above, 0.0, below, 0.0), earlier + int(np.count_nonzero(~finite))

    def value(self, part: Part) -> float:
        return float(self.metric.compute(_quotient(part)))

    def _then(self, earlier: Part, later: Part) -> Part:
        return _words(self.metric.merge(_quotient(earlier), _quotient(later)))
