"""One sum over another."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import final

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, namespace
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.protocol import Transform, Unordered
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.stats.wrappers import check_transform


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ratio(Unordered):
    """The sum of one value divided by the sum of another, or NaN if that is zero.

    Log both values in the same call. Their elements are paired along the leading axes that they
    share. If an element is not finite, its whole pair is skipped, so that both sums cover the same
    data. If the two values have one shape, the same goes for an element that is masked. Otherwise,
    as with a loss for each token over the bytes of each row, a mask applies to its own value only.

    >>> metrics = jm.Metrics({"per_episode": jm.Ratio("reward", "done")})
    >>> jm.summarize(metrics.update({"reward": jnp.array([1.0, 5.0]), "done": jnp.array([0, 1])}))
    {'per_episode': 6.0}

    Attributes:
        numerator: The name of the value above the line. Like all names, it is looked up in the dict
            in which the metric is declared.
        denominator: The name of the value below the line.
        transform: A function to apply to the numerator first, as in `From`.
    """

    numerator: keys.Key
    denominator: keys.Key
    transform: Transform | None = dataclasses.field(default=None, kw_only=True)

    masking = "pairs"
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
        if any(side.shape[side.ndim - len(self.shape) :] != self.shape for side in sides):
            raise ValueError(
                f"it expects values that end in the shape {self.shape}, but got {sides[0].shape} "
                f"and {sides[1].shape}. Reshape them, or change its shape=."
            )
        return paired(sides, self.shape)


def paired(sides: Sequence[Array], kept: tuple[int, ...] = ()) -> tuple[Array, ...]:
    """The sides in one shape: each summed over the axes between those they share and `kept`."""
    leading = [side.shape[: side.ndim - len(kept)] for side in sides]
    shared = len(list(itertools.takewhile(bool, map(operator.eq, *leading))))
    if shared or not all(leading):
        ranked = zip(sides, map(len, leading), strict=True)
        return tuple(side.sum(axis=tuple(range(shared, rank))) for side, rank in ranked)
    # Batches that have no axis in common make pairs of each element with a zero.
    xp, (above, below) = namespace(*sides), (side.reshape(-1, *kept) for side in sides)
    return (
        xp.concatenate([above, xp.zeros_like(below)]),
        xp.concatenate([xp.zeros_like(above), below]),
    )
