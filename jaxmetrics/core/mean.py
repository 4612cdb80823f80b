"""The mean, which `Metrics.log` declares by default and so belongs to the core."""

import dataclasses
from typing import NamedTuple, final

from jaxmetrics.core.batch import Batch, Reduced
from jaxmetrics.core.exact import Array, Total, divide
from jaxmetrics.core.protocol import Unordered


def itself(values: Array) -> Array:
    return values


class Quotient(NamedTuple):
    """A total and its weight, whose ratio is a mean."""

    total: Total
    weight: Total

    @classmethod
    def zero(cls) -> "Quotient":
        return cls(Total.zero(), Total.zero())

    @classmethod
    def of(cls, found: Reduced) -> "Quotient":
        """The first sum that was asked for, over the weight."""
        assert found.weight is not None
        return cls(found.sums[0], found.weight)

    def plus(self, other: "Quotient") -> "Quotient":
        return Quotient(self.total + other.total, self.weight + other.weight)

    def value(self) -> Array:
        return divide(self.total.rounded(), self.weight.rounded())


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mean(Unordered):
    """The mean of all observations since the last reset, or NaN if there were none.

    Every element counts once, whatever the size of its batch. If a value is `Weighted`, each
    element counts by its weight. To follow recent values, use `Ema` or `Window`. For the spread as
    well, use `Summary`.

    >>> metrics = jm.Metrics({"loss": jm.Mean()})
    >>> metrics = metrics.update({"loss": jnp.array([1.0, 2.0])}).update({"loss": 6.0})
    >>> jm.summarize(metrics)
    {'loss': 3.0}

    Like every metric, it takes `shape=`, which gives each element of the last axes its own result,
    and `lifetime=True`, which makes it survive `Metrics.reset`:

    >>> metrics = jm.Metrics({"by_head": jm.Mean(shape=(2,), lifetime=True)})
    >>> metrics = metrics.update({"by_head": jnp.array([[1.0, 5.0], [3.0, 7.0]])}).reset()
    >>> jm.summarize(metrics)["by_head"].tolist()
    [2.0, 6.0]
    """

    flat = False
    on_host = True  # `compute` also takes NumPy's arrays

    def init(self) -> Quotient:
        return Quotient.zero()

    def measure(self, batch: Batch) -> Quotient:  # `Unordered.update` merges this into the state
        return Quotient.of(batch.reduce(sums=[itself]))

    def merge(self, a: Quotient, b: Quotient) -> Quotient:
        return a.plus(b)

    def compute(self, state: Quotient) -> Array:
        return state.value()
