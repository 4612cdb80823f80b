"""Metrics that keep one number: sums, counts and extremes."""

import dataclasses
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch, weighted_sum
from jaxmetrics.core.exact import Array, Count, Total, float_dtype, namespace
from jaxmetrics.core.metric import Unordered


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sum(Unordered):
    """The compensated sum of all observations, Σwx. It is 0 with no data."""

    _computes_on_host = True

    def init(self) -> Total:
        return Total.zero()

    def update(self, state: Total, batch: Batch) -> Total:
        return state + weighted_sum(batch)

    def merge(self, a: Total, b: Total) -> Total:
        return a + b

    def compute(self, state: Total) -> Total:
        return state


def require_integers(metric: Unordered, key: str, numbers: Array, remedy: str) -> None:
    if numbers.dtype.kind not in "biu":
        raise TypeError(
            f"Key {key!r} is a {type(metric).__name__}, which takes bools and integers, but got "
            f"{numbers.dtype}. Cast the value with astype(int){remedy}."
        )


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Counter(Unordered):
    """The exact total of bools and integers, up to ±2^63, with or without x64 mode."""

    lifetime: bool = dataclasses.field(default=True, kw_only=True)

    _takes_floats = False
    _computes_on_host = True

    def init(self) -> Count:
        return Count.zero()

    def update(self, state: Count, batch: Batch) -> Count:
        return state + Count.sum_of(batch.values)

    def merge(self, a: Count, b: Count) -> Count:
        return a + b

    def compute(self, state: Count) -> Count:
        return state

    def _coerce(self, key: str, numbers: Array) -> Any:
        require_integers(self, key, numbers, ", or declare Sum(lifetime=True)")
        if isinstance(numbers, jax.Array) or numbers.dtype.itemsize < 8:
            return numbers
        if numbers.dtype.kind == "u" and (numbers >= 2**63).any():
            raise ValueError(f"Key {key!r} got {numbers.max()}. A Counter holds less than 2^63.")
        return Count.of(numbers)  # JAX would cut a host int64 to 32 bits

    def _usable(self, values: Any) -> Array:
        return jnp.ones(values.shape, bool)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Extreme(Unordered):
    """The maximum of `_sign` times the values. Observations are finite, so -inf means none."""

    _sign = 1.0

    def init(self) -> Array:
        return np.full((), -np.inf, float_dtype())

    def update(self, state: Array, batch: Batch) -> Array:
        signed = namespace(batch.values).where(batch.valid, self._sign * batch.values, -np.inf)
        return self.merge(state, signed.max())

    def merge(self, a: Array, b: Array) -> Array:
        return namespace(a, b).maximum(a, b)

    def compute(self, state: Array) -> Array:
        return namespace(state).where(state == -np.inf, np.nan, self._sign * state)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Max(_Extreme):
    """The largest observation."""

    _computes_on_host = True


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Min(_Extreme):
    """The smallest observation."""

    _sign = -1.0
    _computes_on_host = True
