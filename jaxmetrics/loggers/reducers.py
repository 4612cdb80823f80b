"""Runs the catalogue's simple metrics on NumPy float64.

NumPy sums a batch, and the metric's own `merge` and `compute` do the rest. The reducers add what a
host can afford: integers of any size, and means that give a constant back unrounded.

A part sums up some values, and None stands for no values. Parts are never changed in place, so
loggers, results and states can share them.
"""

# The catalogue's arithmetic is typed for arrays, and here it runs on Python floats.
# mypy: disable-error-code="arg-type, return-value"

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics.core.exact import Total
from jaxmetrics.core.mean import Mean, Quotient
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.loggers.values import (
    Captured,
    HostBatch,
    as_float64,
    batch_of,
    capture_numbers,
    elements,
    extremes,
    shape_of,
    skipped_earlier,
)
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats import ema
from jaxmetrics.stats.ratio import paired
from jaxmetrics.stats.simple import Min

Part = Any  # each reducer has its own type
Skipped = int | np.ndarray  # a count of non-finite values, in the metric's shape

_MEAN = Mean()


class Reducer:
    """What one key does with its values, for one kind of metric."""

    # A snapshot covers all of its logger's values, so it replaces an older one and never adds.
    is_snapshot = False
    weighs = False

    def __init__(self, key: str, metric: Any) -> None:
        self.key, self.metric = key, metric

    def capture(self, value: Any, /) -> Any:
        """Checks one tick, which has a value for each source, and returns what to buffer."""
        return capture_numbers(self.key, value, self.weighs)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, Skipped]:
        """The part for new ticks, and how many values were not finite."""
        batch = batch_of(buffered)
        return (self.measure(batch, held) if batch.values.size else None), batch.skipped

    def then(self, earlier: Part, later: Part) -> Part:
        """Joins parts that followed each other."""
        if earlier is None or later is None:
            return later if earlier is None else earlier
        return later if self.is_snapshot else self._then(earlier, later)

    def pool(self, parts: list[Part]) -> Part:
        """Joins the parts of workers that ran side by side."""
        present = [part for part in parts if part is not None]
        return self._pool(present) if len(present) > 1 else next(iter(present), None)

    def report(self, part: Part, into: Flat) -> None:
        """Adds the key's results."""
        into[self.key] = math.nan if part is None else self.compute(part)

    def length(self, part: Part) -> int:
        """How many values a part keeps one by one."""
        return 0

    def measure(self, batch: HostBatch, held: Part) -> Part:
        raise NotImplementedError

    def compute(self, part: Part) -> float:
        return float(self.metric.compute(part))

    def encode(self, part: Part, /) -> Any:
        """The part as it is stored in a state."""
        return list(part)

    def decode(self, stored: Any, /) -> Part:
        return list(stored)

    def _then(self, earlier: Part, later: Part) -> Part:
        return self.metric.merge(earlier, later)

    def _pool(self, parts: list[Part]) -> Part:
        return functools.reduce(self._then, parts)


@np.errstate(all="ignore")  # an overflow reads as infinite
def _total(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.add.reduce(values) if weights is None else values.dot(weights))


class Extremes(Reducer):
    """The state of `Max`, or that of `Min`, which is the largest of the negated values."""

    def measure(self, batch: HostBatch, held: Part) -> float:
        lowest, highest = batch.bounds or extremes(batch.values)
        return -lowest if isinstance(self.metric, Min) else highest

    def encode(self, part: float) -> list[float]:
        return [float(part)]

    def decode(self, stored: list[float]) -> float:
        return float(*stored)


class Sums(Reducer):
    """The sum of the integers and, once there has been a float, the two words of their `Total`."""

    weighs = True

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, Skipped]:
        if type(buffered[0]) is int and set(map(type, buffered)) == {int}:
            return [sum(buffered)], 0
        part, skipped = super().fold(buffered, held)
        exact = None if part is None else _integer_total(buffered)
        return (part if exact is None else [exact]), skipped

    def report(self, part: Part, into: Flat) -> None:
        into[self.key] = 0 if part is None else self.compute(part)

    def measure(self, batch: HostBatch, held: Part) -> list[float]:
        return [0, _total(batch.values, batch.weights), 0.0]

    def compute(self, part: list[float]) -> float:
        integers, *words = part
        return integers + sum(words)

    def _then(self, earlier: list[float], later: list[float]) -> list[float]:
        (integers, *words), (more_integers, *more_words) = earlier, later
        if not (words and more_words):
            return [integers + more_integers, *words, *more_words]
        total = Total(*words) + Total(*more_words)
        return [integers + more_integers, total.high, total.low]


def _integer_total(buffered: list[Captured]) -> int | None:
    """The exact sum of the finite values, if they are all integers."""
    total = 0
    for each in buffered:
        if isinstance(each, int):
            total += each
        elif not isinstance(each, Feed):
            if math.isfinite(each):
                return None
        elif each.value.dtype.kind in "biu" and not each.weights:
            total += sum(elements(each)[0].tolist())
        elif batch_of([each]).values.size:
            return None
    return total


class Counts(Sums):
    """Sums that refuse what a `Counter` does."""

    weighs = False

    def capture(self, value: Any, /) -> Captured:
        captured = super().capture(value)
        if type(captured) is not int:
            numbers = captured.value if isinstance(captured, Feed) else np.asarray(captured)
            try:
                self.metric.prepare(numbers)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Key {self.key!r} is a Counter: {error}") from None
        return captured


def _words(sums: Quotient) -> tuple[float, float, float, float]:
    return sums.total.high, sums.total.low, sums.weight.high, sums.weight.low


def _quotient(words: Sequence[float]) -> Quotient:
    return Quotient(Total(*words[:2]), Total(*words[2:4]))


class Averaged(NamedTuple):
    """The words of a `Quotient`, and its values' range, within which a constant stays unrounded."""

    total: float
    total_error: float
    weight: float
    weight_error: float
    lowest: float
    highest: float
    workers: int = 1  # for an EMA, how many averages were pooled in it


class Means(Reducer):
    weighs = True

    def measure(self, batch: HostBatch, held: Part) -> Averaged:
        values, weights = batch.values, batch.weights
        lowest, highest = batch.bounds or extremes(values)
        is_plain = weights is None and lowest > -1e280 and highest < 1e280  # `errstate` is slow
        total = float(np.add.reduce(values)) if is_plain else _total(values, weights)
        weight = float(len(values)) if weights is None else _total(weights)
        return Averaged(total, 0.0, weight, 0.0, lowest, highest)

    def compute(self, part: Averaged) -> float:
        total, weight = part.total + part.total_error, part.weight + part.weight_error
        if not (weight and math.isfinite(total + weight)):
            return float(_MEAN.compute(_quotient(part)))
        mean = total / weight
        return part.lowest if mean < part.lowest else part.highest if mean > part.highest else mean

    def encode(self, part: Averaged) -> list[float]:
        return list(part if self.is_snapshot else part[:-1])

    def decode(self, stored: list[Any]) -> Averaged:
        return Averaged(*stored)

    def _then(self, earlier: Averaged, later: Averaged) -> Averaged:
        lowest, highest = min(earlier.lowest, later.lowest), max(earlier.highest, later.highest)
        sums = _MEAN.merge(_quotient(earlier), _quotient(later))
        return Averaged(*_words(sums), lowest, highest, earlier.workers + later.workers)


class Emas(Means):
    is_snapshot = True

    def measure(self, batch: HostBatch, held: Averaged | None) -> Averaged:
        ticks = None if batch.ticks is None else np.unique(batch.ticks, return_inverse=True)[1]
        count = batch.values.size if ticks is None else int(ticks[-1]) + 1
        gains, weight, keep, lose = _gains(self.metric.coeff, count, held.workers if held else 0)
        if ticks is not None:  # an array is one tick, as on the device
            with np.errstate(all="ignore"):
                gains = gains[ticks] * (1 if batch.weights is None else batch.weights)
            weight = _total(gains)
        total = _total(batch.values, gains)
        lowest, highest = batch.bounds or extremes(batch.values)
        if held is None:
            return Averaged(total, 0.0, weight, 0.0, lowest, highest)
        plain_total = total + keep * (held.total + held.total_error)
        plain_weight = weight + keep * (held.weight + held.weight_error)
        words = plain_total, 0.0, plain_weight, 0.0  # enough, if rounding fades as fast as it comes
        if lose < 0.1 or not math.isfinite(plain_total + plain_weight):
            added = _quotient((total, 0.0, weight, 0.0))
            words = _words(ema.decayed(_quotient(held), keep, lose).plus(added))
        return Averaged(*words, min(lowest, held.lowest), max(highest, held.highest), held.workers)


@functools.lru_cache(maxsize=64)
@np.errstate(all="ignore")  # the oldest weights underflow
def _gains(coeff: float, ticks: int, workers: int) -> tuple[np.ndarray, float, float, float]:
    """After a merge, a new value stands for a tick of every worker. With none, it is the first."""
    gains, keep, lose = ema.gains(coeff, np.ones(ticks, bool), workers > 0, np.float64())
    gains = gains * max(workers, 1)
    return gains, _total(gains), float(keep), float(lose)


class Ratios(Reducer):
    """Values come in pairs, which are skipped as a whole."""

    def capture(self, *values: Any) -> tuple[Captured, ...]:
        return tuple(capture_numbers(self.key, side) for side in values)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Quotient, int]:
        try:
            pairs, earlier = np.array(buffered, np.float64).T, 0
        except (TypeError, OverflowError):  # not all are plain numbers
            pairs = np.concatenate([_pairs(*tick) for tick in buffered], axis=1)
            earlier = sum(map(skipped_earlier, buffered))
        finite = np.isfinite(pairs).all(axis=0)
        sums = Quotient(*(Total.of(_total(side)) for side in pairs[:, finite]))
        return sums, earlier + int(np.count_nonzero(~finite))

    def encode(self, part: Quotient) -> list[float]:
        return list(_words(part))

    decode = staticmethod(_quotient)


@np.errstate(all="ignore")
def _pairs(above: Captured, below: Captured) -> np.ndarray:
    """One tick of a ratio as `[2, pairs]`. Sides of one shape share their masks."""
    arrays = [side for side in (above, below) if isinstance(side, Feed)]
    masks = [mask for side in arrays for mask in side.masks]
    shared = masks if shape_of(above) == shape_of(below) else []
    return np.reshape(paired([as_float64(above, shared), as_float64(below, shared)]), (2, -1))
