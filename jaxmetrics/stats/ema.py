"""The exponential moving average."""

import dataclasses
import math
import numbers
from typing import NamedTuple, final

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, namespace
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.metric import Metric

_LOG_OF_ZERO = -1e3  # its exponential is 0, but unlike -inf it can be multiplied by 0


class Average(NamedTuple):
    sums: Quotient
    started: Array


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ema(Metric):
    """An exponential moving average over ticks, S / C.

    The first tick with a valid value sets S = Σwx and C = Σw. Each later one moves both toward
    its own sums by `coeff`. A tick with no valid value changes nothing.

    Attributes:
        coeff: The weight of the newest tick, above 0 and at most 1.
    """

    coeff: float = 0.01
    lifetime: bool = dataclasses.field(default=True, kw_only=True)

    _computes_on_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.coeff, numbers.Real) and 0 < float(self.coeff) <= 1):
            raise ValueError(
                f"Ema got coeff={self.coeff!r}. Pass a coefficient above 0 and at most 1: the "
                "weight of the newest tick, such as 0.01 to average over about 100 ticks."
            )
        self._set(coeff=float(self.coeff))

    def init(self) -> Average:
        return Average(Quotient.zero(), np.False_)

    def update(self, state: Average, batch: Batch) -> Average:
        xp = namespace(batch.values)
        fed, one = batch.valid.any(), xp.ones((), batch.values.dtype)
        keep, lose = xp.where(fed, 1 - self.coeff, one), xp.where(fed, self.coeff, 0 * one)
        gain = xp.where(state.started, self.coeff, one)
        return self._blend(state, batch, gain, keep, lose)

    def extend(self, state: Average, batch: Batch) -> Average:
        gain, keep, lose = self._gains(batch.valid.any(axis=1), state.started, batch.values)
        return self._blend(state, batch, gain[:, None], keep, lose)

    def merge(self, a: Average, b: Average) -> Average:
        return Average(a.sums.plus(b.sums), a.started | b.started)

    def split(self, state: Average, n: int) -> Average:
        # Every part must know that the average has begun, or it would weigh its first tick fully.
        return super().split(state, n)._replace(started=jnp.broadcast_to(state.started, (n,)))

    def compute(self, state: Average) -> Array:
        return state.sums.value()

    def _gains(self, fed: Array, started: Array, like: Array) -> tuple[Array, Array, Array]:
        """Each tick's weight after a run of ticks, and what the old sums keep and lose."""
        xp = namespace(like)
        decay = math.log1p(-self.coeff) if self.coeff < 1 else _LOG_OF_ZERO
        rank = xp.cumsum(fed, dtype=np.int32)
        later = (rank[-1] - rank).astype(like.dtype)
        gain = xp.exp(decay * later)
        gain = xp.where(started | (rank > 1), self.coeff * gain, gain)
        total = decay * rank[-1].astype(like.dtype)
        return gain, xp.exp(total), -xp.expm1(total)

    def _blend(
        self, state: Average, batch: Batch, gain: Array, keep: Array, lose: Array
    ) -> Average:
        """`keep` times the old sums, plus the observations weighed by `gain`."""
        old = decayed(state.sums, keep, lose)
        weights = batch.weights * gain
        new = Quotient.of(Batch(*(x.reshape(-1) for x in (batch.values, batch.valid, weights))))
        return Average(old.plus(new), state.started | batch.valid.any())


def decayed(sums: Quotient, keep: Array, lose: Array) -> Quotient:
    return Quotient(sums.total.decayed(keep, lose), sums.weight.decayed(keep, lose))
