"""One sum over another."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import final

import jax
import jax.numpy as jnp

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Total
from jaxmetrics.core.feeds import Feed, checked
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.metric import Metric, Unordered
from jaxmetrics.core.values import Input
from jaxmetrics.stats.wrappers import Transform, check_transform, transformed


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ratio(Unordered):
    """The sum of one named value over the sum of another, and NaN over zero.

    Both are fed in the same call. Their elements are paired along the leading axes that they
    share, and a non-finite element drops its whole pair, so that neither sum runs ahead.

    Attributes:
        numerator: A value's name, relative to the dict in which this is declared.
        denominator: Likewise.
        transform: A function applied to the numerator, as in `From`.
    """

    numerator: keys.Key
    denominator: keys.Key
    transform: Transform | None = dataclasses.field(default=None, kw_only=True)

    _takes_floats = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transform(self, self.transform)
        self._set(numerator=keys.as_key(self.numerator), denominator=keys.as_key(self.denominator))

    def init(self) -> Quotient:
        return Quotient.zero()

    def update(self, state: Quotient, batch: Batch) -> Quotient:
        return state.plus(Quotient(*map(Total.sum_of, batch.values)))

    def merge(self, a: Quotient, b: Quotient) -> Quotient:
        return a.plus(b)

    def compute(self, state: Quotient) -> Array:
        return state.value()

    def _sources(self) -> tuple[str, ...]:
        return keys.as_key(self.numerator), keys.as_key(self.denominator)

    def _storage(self) -> tuple[Metric, bool]:
        return Ratio("numerator", "denominator", shape=self.shape, lifetime=self.lifetime), False

    def _feed(self, inputs: Sequence[Input], timed: bool) -> Feed:
        given = transformed(inputs[0], self.transform, timed), inputs[1]
        sides = [checked(self, side, timed) for side in given]
        leading = [side.shape[: len(side.shape) - len(self.shape)] for side in sides]
        shared = len(list(itertools.takewhile(bool, map(operator.eq, *leading))))
        if shared < timed:
            raise ValueError(
                f"{inputs[0].key!r} has {leading[0][0]} ticks, but {inputs[1].key!r} has "
                f"{leading[1][0]}. Stack both over the same ticks."
            )

        values = list(map(_zero_where_masked, sides))
        if shared == timed < min(map(len, leading)):
            return Feed(_apart(values, leading, shared))
        summed = (
            x.sum(axis=tuple(range(shared, len(at)))) for x, at in zip(values, leading, strict=True)
        )
        return Feed(tuple(summed))


def _zero_where_masked(side: Feed) -> Array:
    return functools.reduce(
        lambda values, mask: jnp.where(mask, values, 0), side.masks, side.values
    )


def _apart(values: list[Array], leading: list[tuple[int, ...]], axis: int) -> tuple[Array, Array]:
    """Batches that have no axis in common, as pairs of each element with a zero."""
    above, below = (
        jax.lax.collapse(jnp.asarray(x), axis, len(at))
        for x, at in zip(values, leading, strict=True)
    )
    return (
        jnp.concatenate([above, jnp.zeros_like(below)], axis),
        jnp.concatenate([jnp.zeros_like(above), below], axis),
    )
