"""The exponential moving average."""

import dataclasses
import functools
import math
import numbers
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, Total, float_dtype, namespace, select
from jaxmetrics.core.mean import Quotient, itself
from jaxmetrics.core.protocol import InputMetric
from jaxmetrics.core.reductions import exact_sum

_LOG_OF_ZERO = -1e3  # its exponential is 0, but unlike -inf it can be multiplied by 0


class Average(NamedTuple):
    sums: Quotient
    started: Array


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ema(InputMetric):
    """An exponential moving average, which moves once for each call that logs it.

    It keeps one moving average of each call's sum, and one of its number of observations (or their
    total weight). The result is their ratio, so a larger batch counts for more. The first call with
    data sets both, so there is no bias toward zero at the start. A call in which everything is
    masked changes nothing.

    It survives resets unless you pass `lifetime=False`. To average a fixed number of recent
    observations instead, use `Window`.

    >>> metrics = jm.Metrics({"loss": jm.Ema(0.25)}).update({"loss": 8.0}).update({"loss": 4.0})
    >>> jm.summarize(metrics)
    {'loss': 7.0}

    Attributes:
        coeff: The weight of the newest call, above 0 and at most 1. What other libraries call a
            decay of 0.99 is a `coeff` of 0.01.
    """

    coeff: float = 0.01
    lifetime: bool = dataclasses.field(default=True, kw_only=True)

    flat = False
    on_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.coeff, numbers.Real) and 0 < float(self.coeff) <= 1):
            raise ValueError(
                f"Ema got coeff={self.coeff!r}. Pass a coefficient above 0 and at most 1: the "
                "weight of the newest tick, such as 0.01 to average over about 100 ticks."
            )
        vars(self).update(coeff=float(self.coeff))

    def init(self) -> Average:
        return Average(Quotient.zero(), np.array(False))

    def update(self, state: Average, batch: Batch) -> Average:
        found = batch.reduce(sums=[itself])
        has_data, one = _is_positive(found.count), jnp.ones((), batch.weights.dtype)
        keep = jnp.where(has_data, 1 - self.coeff, one)
        lose = jnp.where(has_data, self.coeff, 0 * one)
        gain = jnp.where(state.started, self.coeff, one)
        new = Quotient(*(Total.of(gain * each.high) for each in Quotient.of(found)))
        return Average(decayed(state.sums, keep, lose).plus(new), state.started | has_data)

    def extend(self, state: Average, batch: Batch) -> Average:
        has_data = _is_positive(jax.vmap(exact_sum)(batch.valid))
        gain, keep, lose = gains(self.coeff, has_data, state.started, batch.weights)
        found = batch.reduce(sums=[itself], scale=jnp.expand_dims(gain, range(1, batch.valid.ndim)))
        sums = decayed(state.sums, keep, lose).plus(Quotient.of(found))
        return Average(sums, state.started | has_data.any())

    def merge(self, a: Average, b: Average) -> Average:
        return Average(a.sums.plus(b.sums), a.started | b.started)

    def then(self, earlier: Average, later: Average) -> Average:
        return select(later.started, later, earlier)  # an average cannot be continued from outside

    def split(self, state: Average, n: int) -> Average:
        # Every part must know that the average has begun, or it would weigh its first tick fully.
        return super().split(state, n)._replace(started=jnp.broadcast_to(state.started, (n,)))

    def compute(self, state: Average) -> Array:
        return state.sums.value()


def gains(coeff: float, has_data: Array, started: Array, like: Array) -> tuple[Array, Array, Array]:
    """Each tick's weight after a run of ticks, and what the old sums keep and lose."""
    xp = namespace(like)
    decay = math.log1p(-coeff) if coeff < 1 else _LOG_OF_ZERO
    rank = xp.cumsum(has_data, dtype=np.int32)
    gain, _ = decay_over(rank[-1] - rank, decay, len(rank))
    gain = xp.where(started | (rank > 1), coeff * gain, gain)
    return gain, *decay_over(rank[-1], decay, len(rank))


def decay_over(steps: Array, log_factor: float, most: int = 2**32 - 1) -> tuple[Array, Array]:
    """What is kept and what is lost after up to `most` steps that each multiply by one factor."""
    xp, log_factor = namespace(steps), max(log_factor, _LOG_OF_ZERO)

    def by_exp(steps: Array) -> tuple[Array, Array]:
        exponent = log_factor * steps.astype(float)
        return xp.exp(exponent), -xp.expm1(exponent)

    if xp is np:
        return by_exp(steps)
    by_bits = functools.partial(_decay_by_bits, log_factor=log_factor, most=most)
    return jax.lax.platform_dependent(steps, tpu=by_bits, default=by_exp)


def _decay_by_bits(steps: Array, log_factor: float, most: int) -> tuple[Array, Array]:
    """Multiplies powers that the host computes, since a TPU's `exp` may have four right digits."""
    keep, lose = jnp.ones_like(steps, float_dtype()), jnp.zeros_like(steps, float_dtype())
    for bit in range(most.bit_length()):
        log_power, rest = log_factor * 2**bit, steps >> bit
        if math.exp(log_power) < np.finfo(keep.dtype).tiny:  # as are all the higher powers
            return jnp.where(rest == 0, keep, 0), jnp.where(rest == 0, lose, 1)
        is_set = rest & 1 == 1
        lose = jnp.where(is_set, lose - keep * math.expm1(log_power), lose)
        keep = jnp.where(is_set, keep * math.exp(log_power), keep)
    return keep, lose


def _is_positive(count: Count) -> Array:
    return count.low | count.high != 0


def decayed(sums: Quotient, keep: Array, lose: Array) -> Quotient:
    return Quotient(sums.total.decayed(keep, lose), sums.weight.decayed(keep, lose))
