"""One sum over another."""

import dataclasses
import itertools
import operator
from typing import final

import jax
import jax.numpy as jnp

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.protocol import Transform, Unordered
from jaxmetrics.core.reduction import exact_sum
from jaxmetrics.stats.wrappers import check_transform


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ratio(Unordered):
    """The sum of one named value over the sum of another, and NaN over zero.

    Both are fed in the same call. Their elements are paired along the leading axes that they
    share, and a non-finite element drops its whole pair, so that neither sum runs ahead.

    >>> metrics = jm.Metrics({"per_episode": jm.Ratio("reward", "done")})
    >>> jm.summarize(metrics.update({"reward": jnp.array([1.0, 5.0]), "done": jnp.array([0, 1])}))
    {'per_episode': 6.0}

    Attributes:
        numerator: A value's name, relative to the dict in which this is declared.
        denominator: Likewise.
        transform: A function applied to the numerator, as in `From`.
    """

    numerator: keys.Key
    denominator: keys.Key
    transform: Transform | None = dataclasses.field(default=None, kw_only=True)

    masking = "sources"
    flat = False
    on_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transform(self, self.transform)
        vars(self).update(
            numerator=keys.as_key(self.numerator), denominator=keys.as_key(self.denominator)
        )

    def init(self) -> Quotient:
        return Quotient.zero()

    def measure(self, batch: Batch) -> Quotient:
        return Quotient(*map(exact_sum, batch.values))

    def merge(self, a: Quotient, b: Quotient) -> Quotient:
        return a.plus(b)

    def compute(self, state: Quotient) -> Array:
        return state.value()

    @property
    def sources(self) -> tuple[keys.Key, ...]:  # type: ignore[override]
        return self.numerator, self.denominator

    def canonical(self) -> "Ratio":
        return Ratio("numerator", "denominator", shape=self.shape, lifetime=self.lifetime)

    def prepare(self, *values: Array) -> tuple[Array, ...]:
        sides = super().prepare(*values)
        leading = [side.shape[: side.ndim - len(self.shape)] for side in sides]
        if any(x.shape != at + self.shape for x, at in zip(sides, leading, strict=True)):
            raise ValueError(
                f"it expects values that end in the shape {self.shape}, but got {sides[0].shape} "
                f"and {sides[1].shape}. Reshape them, or change its shape=."
            )
        shared = len(list(itertools.takewhile(bool, map(operator.eq, *leading))))
        pairs = zip(sides, map(len, leading), strict=True)
        if not shared and all(leading):
            return _apart(*(jax.lax.collapse(jnp.asarray(x), 0, rank) for x, rank in pairs))
        return tuple(x.sum(axis=tuple(range(shared, rank))) for x, rank in pairs)


def _apart(above: Array, below: Array) -> tuple[Array, Array]:
    """Batches that have no axis in common, as pairs of each element with a zero."""
    return (
        jnp.concatenate([above, jnp.zeros_like(below)]),
        jnp.concatenate([jnp.zeros_like(above), below]),
    )
