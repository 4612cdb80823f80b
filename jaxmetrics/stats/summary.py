"""Moments and extremes together."""

import dataclasses
import operator
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.batch import Batch, is_weighted
from jaxmetrics.core.exact import (
    Array,
    Count,
    Total,
    as_floats,
    divide,
    float_dtype,
    is_half,
    select,
)
from jaxmetrics.core.mean import Quotient, itself
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Unordered
from jaxmetrics.core.terms import Term
from jaxmetrics.stats.simple import Max, Min


class _Moments(NamedTuple):
    count: Count  # type: ignore[assignment]
    nonzero: Count
    sums: Quotient
    centre: Total  # the mean in two words, so that differences of close means keep their digits
    squares: Total  # Σ w (x - mean)²
    lowest: Array
    highest: Array


def checked_ddof(metric: Metric, ddof: Any) -> int:
    if not isinstance(ddof, int | np.integer) or ddof < 0:
        raise ValueError(
            f"{type(metric).__name__} got ddof={ddof!r}. Pass 0 for the population variance, "
            "or 1 for the sample variance."
        )
    return int(ddof)


def centred(
    batch: Batch, sums: Quotient, lowest: Array, highest: Array, term: Term = itself
) -> tuple[Total, Total]:
    """The mean in two words, and Σ w (x - mean)², where x is `term` of the batch's values."""
    if is_weighted(batch) or lowest.dtype != np.float32:
        # Products with weights are rounded, and so is a CPU's sum of float64. Beside a large
        # offset that error can exceed the spread, so a pass about the rough mean corrects it.
        rough = _within(lowest, _over_weight(sums.total.high, sums), highest)
        (gaps,) = batch.reduce(sums=[lambda x, mean: term(x) - mean], given=rough).sums
        centre = Total.of(rough) + Total.of(_over_weight(gaps.high, sums))
    else:
        centre = _mean(sums, lowest, highest)
    squared = [lambda x, mean: deviation(term(x), mean) ** 2]
    return centre, batch.reduce(sums=squared, given=centre).sums[0]


def deviation(x: Array, mean: Total) -> Array:
    return x - mean.high - mean.low


def _over_weight(total: Array, sums: Quotient) -> Array:
    return total / lax.max(sums.weight.high, np.finfo(total.dtype).tiny)


def _within(lowest: Array, mean: Array, highest: Array) -> Array:
    """Makes a mean exact for a constant, finite if a sum overflowed, and 0 with no data."""
    mean = lax.clamp(lowest, mean, highest)
    return jnp.where(lax.is_finite(mean), mean, 0)


def _mean(sums: Quotient, lowest: Array, highest: Array) -> Total:
    rough = _within(lowest, _over_weight(sums.total.high, sums), highest)
    offset = _over_weight(_remainder(sums.total, rough, sums.weight), sums)
    return Total(rough, _within(lowest - rough, offset, highest - rough))


def _remainder(total: Total, factor: Array, other: Total) -> Array:
    """`total - factor * other`, from products of half-length floats, which are exact."""
    limits = np.finfo(factor.dtype)
    a, b = (lax.reduce_precision(x, limits.nexp, limits.nmant // 2) for x in (factor, other.high))
    left = total.high - a * b - a * (other.high - b) - (factor - a) * b
    return left - (factor - a) * (other.high - b) + (total.low - factor * other.low)


def _centred_from_squares(
    sums: Quotient, squares: Total, lowest: Array, highest: Array
) -> tuple[Total, Total]:
    """`centred` with no second pass, as Σx² - mean Σx. That cancels, so both must be exact."""
    centre = _mean(sums, lowest, highest)
    left = _remainder(squares, centre.high, sums.total) - centre.low * sums.total.high
    left = jnp.where(lax.is_finite(left), jnp.maximum(left, 0), np.inf)
    return centre, Total.of(jnp.where(lowest < highest, left, 0))


class Pooling(NamedTuple):
    """How the moments of two samples with these total weights join."""

    weight_a: Array
    weight_b: Array
    weight: Array

    @staticmethod
    def gap(a: Total, b: Total) -> Array:
        """The second mean less the first."""
        return (b.high - a.high) + (b.low - a.low)

    def centre(self, a: Total, b: Total) -> Total:
        """The mean of both."""
        # Moving from the heavier side keeps the step, and so its rounding error, small.
        from_b = self.weight_a < self.weight_b
        share = jnp.where(from_b, -self.weight_a, self.weight_b) / self.weight
        return select(from_b, b, a) + self._if_both(share * self.gap(a, b))

    def between(self, gap_x: Array, gap_y: Array) -> Total:
        """What the gaps between their means add to Σ w (x - mean x) (y - mean y)."""
        return self._if_both(self.weight_a * (self.weight_b / self.weight) * gap_x * gap_y)

    def _if_both(self, term: Array) -> Total:
        return Total.of(jnp.where((self.weight_a > 0) & (self.weight_b > 0), term, 0))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary(Unordered):
    """The mean, spread and extremes of all observations since the last reset.

    The result is a dict of `count`, `sum`, `mean`, `var`, `std`, `min`, `max` and `nonzero`, which
    is the number of observations that are not 0. In `sum`, `mean`, `var` and `std`, a weight of 2
    counts an observation twice. `count` and `nonzero` ignore weights.

    >>> metrics = jm.Metrics({"grad": jm.Summary()}).update({"grad": jnp.array([0.0, 4.0])})
    >>> grad = jm.summarize(metrics)["grad"]
    >>> grad["mean"], grad["std"], grad["max"], grad["nonzero"]
    (2.0, 2.0, 4.0, 1)

    Attributes:
        ddof: 0 for the population variance, or 1 for the sample variance, as in NumPy. With weights
            w, the variance is Σw(x - mean)² / (Σw - ddof). It is NaN unless that divisor is
            positive.
    """

    ddof: int = dataclasses.field(default=0, kw_only=True)

    flat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(ddof=checked_ddof(self, self.ddof))

    def init(self) -> _Moments:
        none, zero = Count.zero(), Total.zero()
        return _Moments(none, none, Quotient.zero(), zero, zero, Min().init(), Max().init())

    def prepare(self, values: Array) -> Array:
        return values if is_half(values) else as_floats(values)

    def measure(self, batch: Batch) -> _Moments:
        # The squares of 16-bit floats are exact in float32, which allows one pass.
        is_exact = is_half(batch.values) and not is_weighted(batch)
        is_exact &= float_dtype() == np.float32
        batch = batch.select(as_floats)
        found = batch.reduce(
            sums=[itself, jnp.square] if is_exact else [itself],
            counts=[lambda x: x == 0],
            maxima=[operator.neg, itself],
        )
        sums, (lowest, highest) = Quotient.of(found), found.maxima
        if batch.valid.size == 1:
            centre = Total.of(batch.values.reshape(()))
            squares = Total.of(centre.low)
        elif is_exact:
            centre, squares = _centred_from_squares(sums, found.sums[1], -lowest, highest)
        else:
            centre, squares = centred(batch, sums, -lowest, highest)
        nonzero = found.count - found.counts[0]
        return _Moments(found.count, nonzero, sums, centre, squares, lowest, highest)

    def merge(self, a: _Moments, b: _Moments) -> _Moments:
        sums = a.sums.plus(b.sums)
        pooling = Pooling(a.sums.weight.high, b.sums.weight.high, sums.weight.high)
        gap = pooling.gap(a.centre, b.centre)
        return _Moments(
            a.count + b.count,
            a.nonzero + b.nonzero,
            sums,
            pooling.centre(a.centre, b.centre),
            a.squares + b.squares + pooling.between(gap, gap),
            Min().merge(a.lowest, b.lowest),
            Max().merge(a.highest, b.highest),
        )

    def compute(self, state: _Moments) -> dict[str, Any]:
        freedom = jnp.maximum(state.sums.weight.rounded() - self.ddof, 0)
        variance = divide(state.squares.rounded(), freedom)
        return {
            "count": state.count,
            "sum": state.sums.total,
            "mean": state.sums.value(),
            "var": variance,
            "std": jnp.sqrt(variance),
            "min": Min().compute(state.lowest),
            "max": Max().compute(state.highest),
            "nonzero": state.nonzero,
        }
