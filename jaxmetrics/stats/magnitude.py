"""The size of activations and gradients, however small or large.

In float32 the square of 1e-25 is 0 and that of 1e20 is infinite, and those are just the gradients
that someone needs to see. So the state holds its sums in a unit near the largest observation. The
unit is a power of two, so changing it rounds nothing.
"""

import dataclasses
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch, is_weighted
from jaxmetrics.core.exact import Array, Total, divide, float_dtype, power_of_two_below
from jaxmetrics.core.mean import itself
from jaxmetrics.core.protocol import Unordered


class Sizes(NamedTuple):
    """The state of a `Magnitude`, for observations x with weights w."""

    weight: Total  # Σ w
    zeros: Total  # Σ w, where x is 0
    total: Total  # Σ w x / unit
    squares: Total  # Σ w (x / unit)²
    largest: jax.Array  # of |x|, or 0 with no data

    @property
    def unit(self) -> jax.Array:
        return power_of_two_below(self.largest)

    def beside(self, largest: jax.Array) -> "Sizes":
        """The same sums, in the unit of a larger observation."""
        # Not 0, which would make NaN of a sum that has overflowed.
        factor = jnp.maximum(self.unit / power_of_two_below(largest), np.finfo(largest.dtype).tiny)
        total, squares = self.total.times(factor), self.squares.times(factor).times(factor)
        return self._replace(total=total, squares=squares, largest=largest)


def _is_zero(values: jax.Array) -> jax.Array:
    return values == 0


def _one_if_zero(values: jax.Array) -> jax.Array:
    return _is_zero(values).astype(values.dtype)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Magnitude(Unordered):
    """How large activations or gradients are, from one pass over them.

    The result is a dict of `rms`, `max_abs`, `mean`, and `zeros`, which is the share of the
    observations that are 0. They are right for sizes from 1e-30 to 1e30, whose squares float32
    cannot hold. In all but `max_abs`, a weight of 2 counts an observation twice.

    >>> metrics = jm.Metrics({"grad": jm.Magnitude()}).update({"grad": jnp.array([0, 0, 0, -4.0])})
    >>> jm.summarize(metrics)["grad"]
    {'max_abs': 4.0, 'mean': -1.0, 'rms': 2.0, 'zeros': 0.75}
    """

    flat = False

    def init(self) -> Sizes:
        zero = Total.zero()
        return Sizes(zero, zero, zero, zero, jnp.zeros((), float_dtype()))

    def measure(self, batch: Batch) -> Sizes:
        # Without weights the zeros are counted, which spares a CPU another pass.
        if is_weighted(batch):
            found = batch.reduce(sums=[itself, _one_if_zero], maxima=[abs], norms=[itself])
            zeros = found.sums[1]
        else:
            found = batch.reduce(sums=[itself], counts=[_is_zero], maxima=[abs], norms=[itself])
            zeros = found.counts[0].as_total(batch.valid.size)
        assert found.weight is not None
        largest = jnp.maximum(found.maxima[0], 0)
        per_unit = 1 / power_of_two_below(largest)
        squares = Total.of(jnp.square(found.norms[0] * per_unit))
        return Sizes(found.weight, zeros, found.sums[0].times(per_unit), squares, largest)

    def merge(self, a: Sizes, b: Sizes) -> Sizes:
        largest = jnp.maximum(a.largest, b.largest)
        a, b = a.beside(largest), b.beside(largest)
        return Sizes(
            a.weight + b.weight,
            a.zeros + b.zeros,
            a.total + b.total,
            a.squares + b.squares,
            largest,
        )

    def compute(self, state: Sizes) -> dict[str, Array]:
        weight = state.weight.rounded()
        return {
            "rms": jnp.sqrt(divide(state.squares.rounded(), weight)) * state.unit,
            "max_abs": jnp.where(weight > 0, state.largest, np.nan),
            "mean": divide(state.total.rounded(), weight) * state.unit,
            "zeros": divide(state.zeros.rounded(), weight),
        }
