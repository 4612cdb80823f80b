"""The mean, which `Metrics.log` declares by default and so belongs to the core."""

import dataclasses
from typing import NamedTuple, final

from jaxmetrics.core.batch import Batch, total_weight, weighted_sum
from jaxmetrics.core.exact import Array, Total, divide
from jaxmetrics.core.metric import Unordered


class Quotient(NamedTuple):
    """Two compensated sums, read as one over the other."""

    total: Total
    weight: Total

    @classmethod
    def zero(cls) -> "Quotient":
        return cls(Total.zero(), Total.zero())

    @classmethod
    def of(cls, batch: Batch) -> "Quotient":
        return cls(weighted_sum(batch), total_weight(batch))

    def plus(self, other: "Quotient") -> "Quotient":
        return Quotient(self.total + other.total, self.weight + other.weight)

    def value(self) -> Array:
        return divide(self.total.rounded(), self.weight.rounded())


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mean(Unordered):
    """The mean of all observations, Σwx / Σw."""

    _computes_on_host = True

    def init(self) -> Quotient:
        return Quotient.zero()

    def update(self, state: Quotient, batch: Batch) -> Quotient:
        return state.plus(Quotient.of(batch))

    def merge(self, a: Quotient, b: Quotient) -> Quotient:
        return a.plus(b)

    def compute(self, state: Quotient) -> Array:
        return state.value()
