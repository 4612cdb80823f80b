"""Moments and extremes together."""

import dataclasses
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, Total, divide, select
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.metric import Metric, Unordered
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


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary(Unordered):
    """A dict of `count`, `sum`, `mean`, `var`, `std`, `min`, `max` and `nonzero`.

    Weights act as frequencies in `sum`, `mean`, `var` and `std`; the two counts ignore them.

    Attributes:
        ddof: The variance is Σw(x - mean)² / (Σw - ddof), and NaN unless that divisor is positive.
    """

    ddof: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(ddof=checked_ddof(self, self.ddof))

    def init(self) -> _Moments:
        none, zero = Count.zero(), Total.zero()
        return _Moments(none, none, Quotient.zero(), zero, zero, Min().init(), Max().init())

    def update(self, state: _Moments, batch: Batch) -> _Moments:
        sums = Quotient.of(batch)
        weight = jnp.where(sums.weight.high > 0, sums.weight.high, 1)
        lowest, highest = Min().update(Min().init(), batch), Max().update(Max().init(), batch)
        # Two passes: a rough mean, then the moments about it. Clipping makes it exact for a
        # constant, and finite if the sum overflowed.
        rough = jnp.clip(jnp.nan_to_num(sums.total.high / weight), -lowest, highest)
        rough = jnp.where(batch.valid.any(), rough, 0)
        deviations = jnp.where(batch.valid, batch.values - rough, 0)
        offset = jnp.sum(batch.weights * deviations) / weight
        squares = Total.sum_of(batch.weights * jnp.where(batch.valid, deviations - offset, 0) ** 2)
        tick = _Moments(
            Count.sum_of(batch.valid),
            Count.sum_of(batch.values != 0),
            sums,
            Total.of(rough) + Total.of(offset),
            squares,
            lowest,
            highest,
        )
        return self.merge(state, tick)

    def merge(self, a: _Moments, b: _Moments) -> _Moments:
        sums = a.sums.plus(b.sums)
        weight_a, weight_b = a.sums.weight.high, b.sums.weight.high
        both = (weight_a > 0) & (weight_b > 0)
        gap = (b.centre.high - a.centre.high) + (b.centre.low - a.centre.low)
        share = weight_b / sums.weight.high
        # Moving from the heavier side keeps the step, and so its rounding error, small.
        step = jnp.where(weight_a < weight_b, -weight_a / sums.weight.high, share) * gap
        centre = select(weight_a < weight_b, b.centre, a.centre) + Total.of(
            jnp.where(both, step, 0)
        )
        between = Total.of(jnp.where(both, weight_a * share * gap * gap, 0))
        return _Moments(
            a.count + b.count,
            a.nonzero + b.nonzero,
            sums,
            centre,
            a.squares + b.squares + between,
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
