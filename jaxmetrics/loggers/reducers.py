"""Runs the catalogue's simple metrics on NumPy float64.

A metric's own `measure`, `merge` and `compute` do the arithmetic. The reducers add what a host can
afford and a device cannot: integers of any size, and means that give a constant back unrounded.

A part sums up some values, and None stands for no values. Parts are never changed in place, so
loggers, results and states can share them.
"""

import abc
import functools
import math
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
from jaxmetrics.stats.simple import Sum

Part = Any  # each reducer has its own type
Skipped = int | np.ndarray  # a count of non-finite values, in the metric's shape

_MEAN: Any = Mean()  # their annotations speak of JAX's arrays and batches
_SUM: Any = Sum()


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
        return self.metric.measure(batch)

    def compute(self, part: Part) -> float:
        return float(self.metric.compute(part))

    @abc.abstractmethod
    def encode(self, part: Part, /) -> Any:
        """The part as it is stored in a state."""

    @abc.abstractmethod
    def decode(self, stored: Any, /) -> Part: ...

    def _then(self, earlier: Part, later: Part) -> Part:
        return self.metric.merge(earlier, later)

    def _pool(self, parts: list[Part]) -> Part:
        return functools.reduce(self._then, parts)


class Extremes(Reducer):
    """For `Min` and `Max`."""

    def encode(self, part: float) -> list[float]:
        return [float(part)]

    def decode(self, stored: list[float]) -> float:
        return float(*stored)


class Summed(NamedTuple):
    integers: int
    floats: Total | None = None  # until there has been one, the sum reads as an integer


class Sums(Reducer):
    weighs = True

    def fold(self, buffered: list[Captured], held: Part) -> tuple[Summed | None, Skipped]:
        if type(buffered[0]) is int and set(map(type, buffered)) == {int}:
            return Summed(sum(buffered)), 0  # type: ignore[arg-type]
        part, skipped = super().fold(buffered, held)
        exact = None if part is None else _integer_total(buffered)
        return (part if exact is None else Summed(exact)), skipped

    def report(self, part: Summed | None, into: Flat) -> None:
        into[self.key] = 0 if part is None else self.compute(part)

    def measure(self, batch: HostBatch, held: Part) -> Summed:
        return Summed(0, _SUM.measure(batch))

    def compute(self, part: Summed) -> float:
        return part.integers if part.floats is None else part.integers + part.floats.rounded()

    def encode(self, part: Summed) -> list[float]:
        integers, floats = part
        return [integers] if floats is None else [integers, floats.high, floats.low]

    def decode(self, stored: list[Any]) -> Summed:
        integers, *words = stored
        return Summed(integers, Total(*words) if words else None)

    def _then(self, earlier: Summed, later: Summed) -> Summed:
        floats = earlier.floats or later.floats
        if earlier.floats and later.floats:
            floats = _SUM.merge(earlier.floats, later.floats)
        return Summed(earlier.integers + later.integers, floats)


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


def _words(sums: Quotient) -> list[float]:
    return [sums.total.high, sums.total.low, sums.weight.high, sums.weight.low]


def _quotient(words: list[float]) -> Quotient:
    return Quotient(Total(*words[:2]), Total(*words[2:4]))


class Averaged(NamedTuple):
    """A mean, and the range of its values. Keeping it in that range leaves a constant unrounded."""

    sums: Quotient
    lowest: float
    highest: float
    workers: int = 1  # for an EMA, how many averages were pooled in it


class Means(Reducer):
    weighs = True

    def measure(self, batch: HostBatch, held: Part) -> Averaged:
        return Averaged(_MEAN.measure(batch), *batch.bounds or extremes(batch.values))

    def compute(self, part: Averaged) -> float:
        mean = _MEAN.compute(part.sums)
        if part.lowest <= mean <= part.highest or not math.isfinite(mean):
            return mean
        return part.lowest if mean < part.lowest else part.highest

    def encode(self, part: Averaged) -> list[float]:
        return [*_words(part.sums), part.lowest, part.highest]

    def decode(self, stored: list[Any]) -> Averaged:
        return Averaged(_quotient(stored), *stored[4:])

    def _then(self, earlier: Averaged, later: Averaged) -> Averaged:
        lowest, highest = min(earlier.lowest, later.lowest), max(earlier.highest, later.highest)
        sums = _MEAN.merge(earlier.sums, later.sums)
        return Averaged(sums, lowest, highest, earlier.workers + later.workers)


class Emas(Means):
    """An EMA is the mean of its ticks, weighted by their gains, joined to what it keeps."""

    is_snapshot = True

    def measure(self, batch: HostBatch, held: Averaged | None) -> Averaged:
        ticks = None if batch.ticks is None else np.unique(batch.ticks, return_inverse=True)[1]
        count = batch.values.size if ticks is None else int(ticks[-1]) + 1
        gains, keep, lose = _gains(self.metric.coeff, count, 0 if held is None else held.workers)
        if ticks is not None:  # an array is one tick, as on the device
            with np.errstate(all="ignore"):
                gains = gains[ticks] * (1 if batch.weights is None else batch.weights)
        sums = _MEAN.measure(HostBatch(batch.values, 0, None, gains))
        lowest, highest = batch.bounds or extremes(batch.values)
        if held is None:
            return Averaged(sums, lowest, highest)
        sums = ema.decayed(held.sums, keep, lose).plus(sums)
        return Averaged(sums, min(lowest, held.lowest), max(highest, held.highest), held.workers)

    def encode(self, part: Averaged) -> list[float]:
        return [*super().encode(part), part.workers]


@functools.lru_cache(maxsize=64)
@np.errstate(all="ignore")  # the oldest weights underflow
def _gains(coeff: float, ticks: int, workers: int) -> tuple[np.ndarray, float, float]:
    """After a merge, a new value stands for a tick of every worker. With none, it is the first."""
    gains, keep, lose = ema.gains(coeff, np.ones(ticks, bool), workers > 0, np.float64())
    return gains * max(workers, 1), float(keep), float(lose)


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
        sums = Quotient(*(_SUM.measure(HostBatch(side)) for side in pairs[:, finite]))
        return sums, earlier + int(np.count_nonzero(~finite))

    encode, decode = staticmethod(_words), staticmethod(_quotient)


@np.errstate(all="ignore")
def _pairs(above: Captured, below: Captured) -> np.ndarray:
    """One tick of a ratio as `[2, pairs]`. Sides of one shape share their masks."""
    arrays = [side for side in (above, below) if isinstance(side, Feed)]
    masks = [mask for side in arrays for mask in side.masks]
    shared = masks if shape_of(above) == shape_of(below) else []
    return np.reshape(paired([as_float64(above, shared), as_float64(below, shared)]), (2, -1))
