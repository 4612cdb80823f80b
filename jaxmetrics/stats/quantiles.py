"""Quantiles from a mergeable sketch: exact counts in logarithmic bins over every float."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, float_dtype
from jaxmetrics.core.mean import itself
from jaxmetrics.core.protocol import Unordered
from jaxmetrics.core.reductions.operands import bits_of
from jaxmetrics.core.reductions.wide import as_int64
from jaxmetrics.stats.simple import Max, Min
from jaxmetrics.stats.tally import tally

_BINS_PER_OCTAVE = 36  # a bin's geometric middle is within 2^(1/72) - 1 = 0.97% of its ends
# A table, since processors round `exp2` differently.
_MIDDLES = np.exp2((np.arange(_BINS_PER_OCTAVE) + 0.5) / _BINS_PER_OCTAVE)


class _Sketch(NamedTuple):
    counts: Count  # negative bins, then zero, then positive bins
    lowest: Array
    highest: Array


def _bins_per_sign() -> int:
    limits = np.finfo(float_dtype())
    return (limits.maxexp - limits.minexp) * _BINS_PER_OCTAVE


def _bin(values: Array) -> Array:
    limits, bits = np.finfo(values.dtype), bits_of(jnp.abs(values))
    octave = (bits >> limits.nmant).astype(np.int32) - 1
    fraction = (bits & (2**limits.nmant - 1) | bits_of(np.ones((), values.dtype))).view(
        values.dtype
    )
    within = jnp.floor(jnp.log2(fraction) * _BINS_PER_OCTAVE)  # the fraction is in [1, 2)
    within = jnp.clip(within, 0, _BINS_PER_OCTAVE - 1).astype(np.int32)
    distance = octave * _BINS_PER_OCTAVE + within + 1
    distance = jnp.where(_is_zero(values), 0, distance)
    return _bins_per_sign() + jnp.where(values < 0, -distance, distance)


def _is_zero(values: Array) -> Array:
    return jnp.abs(values) < np.finfo(values.dtype).tiny


def _middle(bins: Array) -> Array:
    offset = bins - _bins_per_sign()
    octave, within = jnp.divmod(jnp.abs(offset) - 1, _BINS_PER_OCTAVE)
    fraction = jnp.asarray(_MIDDLES, float_dtype())[within]
    magnitude = jnp.ldexp(fraction, octave + np.finfo(float_dtype()).minexp)
    return jnp.sign(offset).astype(magnitude.dtype) * magnitude


def _running_totals(counts: Count) -> Count:
    low = jnp.cumsum(counts.low, dtype=np.uint32)
    carries = (low < counts.low).astype(np.uint32)  # where the low word wrapped around
    return Count(low, jnp.cumsum(counts.high + carries, dtype=np.uint32))


def _rank(q: float, total: Count) -> Count:
    """⌈q * total⌉ in integers, with q read as the fraction that was meant: 0.9 is 9/10."""
    tail = min(Fraction(str(q)), 1 - Fraction(str(q)))
    # The bound keeps numerator * denominator, and so every product below, within 63 bits.
    tail = tail.limit_denominator(min(math.isqrt(int(2**61 / tail)), 2**61))
    above, below = np.int64(tail.numerator), np.int64(tail.denominator)
    with jax.enable_x64(True):
        count = as_int64(total)
        whole, rest = lax.div(count, below) * above, lax.rem(count, below) * above
        if q > 0.5:
            return Count.of(count - whole - lax.div(rest, below))
        return Count.of(lax.max(whole + lax.div(rest + below - 1, below), np.int64(1)))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantiles(Unordered):
    """Percentiles of all observations since the last reset, each accurate to 1% of its value.

    The result is a dict with keys such as `p50`, `p90` and `p99`. The quantile `q` of n
    observations is the ⌈qn⌉-th smallest, with no interpolation. Observations are counted in fixed
    bins that cover all floats, so you need not know their range. A key takes 143 KiB, however much
    you log. For bins of your own choice, use `Histogram`.

    >>> metrics = jm.Metrics({"ms": jm.Quantiles((0.5, 1))}).update({"ms": jnp.arange(1, 101)})
    >>> {name: round(value) for name, value in jm.summarize(metrics)["ms"].items()}
    {'p100': 100, 'p50': 50}

    Attributes:
        q: The quantiles to report, as fractions from 0 to 1. Both 0 and 1 are exact.
    """

    q: Sequence[float] | float = (0.5, 0.9, 0.99)

    flat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        fractions = np.asarray(self.q, np.float64).reshape(-1)
        vars(self).update(q=tuple(fractions.tolist()))
        in_range = fractions.size and ((fractions >= 0) & (fractions <= 1)).all()
        if not in_range or len(self._named()) < fractions.size:
            raise ValueError(
                f"Quantiles got q={self.q!r}. Pass distinct fractions from 0 to 1, such as "
                "(0.5, 0.99) for the median and the 99th percentile."
            )

    def init(self) -> _Sketch:
        return _Sketch(Count.zero((2 * _bins_per_sign() + 1,)), Min().init(), Max().init())

    def measure(self, batch: Batch) -> _Sketch:
        return self.update(self.init(), batch)

    def update(self, state: _Sketch, batch: Batch) -> _Sketch:
        if batch.valid.size < state.counts.low.size:
            found = batch.reduce(maxima=[operator.neg, itself])
            counts = tally(state.counts, batch, _bin)
        else:  # after a ReLU half of the values are 0, which a GPU would add to one bin in turn
            found = batch.reduce(maxima=[operator.neg, itself], counts=[_is_zero])
            counts = tally(state.counts, batch, lambda x: jnp.where(_is_zero(x), -1, _bin(x)))
            counts += jax.tree.map(lambda x: jnp.pad(x[None], _bins_per_sign()), found.counts[0])
        lowest, highest = found.maxima
        return _Sketch(
            counts, Min().merge(state.lowest, lowest), Max().merge(state.highest, highest)
        )

    def merge(self, a: _Sketch, b: _Sketch) -> _Sketch:
        lowest, highest = Min().merge(a.lowest, b.lowest), Max().merge(a.highest, b.highest)
        return _Sketch(a.counts + b.counts, lowest, highest)

    def compute(self, state: _Sketch) -> dict[str, Array]:
        up_to = _running_totals(state.counts)
        total = jax.tree.map(lambda words: words[-1], up_to)
        lowest, highest = Min().compute(state.lowest), Max().compute(state.highest)

        def quantile(q: float) -> Array:
            if q in (0, 1):
                return highest if q else lowest
            found = jnp.sum(up_to < _rank(q, total), dtype=jnp.int32)
            return jnp.where(total > 0, jnp.clip(_middle(found), lowest, highest), jnp.nan)

        return {name: quantile(q) for name, q in self._named().items()}

    def _named(self) -> dict[str, float]:
        return {f"p{100 * q:.10g}": q for q in np.ravel(self.q).tolist()}
