"""Metrics that keep one number: sums, counts and extremes."""

import dataclasses
from typing import final

import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, Total, float_dtype, namespace, select
from jaxmetrics.core.mean import itself
from jaxmetrics.core.protocol import Unordered
from jaxmetrics.core.reductions import exact_sum


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sum(Unordered):
    """The sum of all observations since the last reset, or 0 if there were none.

    It keeps track of its own rounding error, so it stays accurate over a long run. A `Weighted`
    value is multiplied by its weight. For integers, such as steps or tokens, use `Counter`.

    >>> jm.summarize(jm.Metrics({"cost": jm.Sum()}).update({"cost": jnp.array([0.5, 2.0])}))
    {'cost': 2.5}
    """

    flat = False
    on_host = True

    def init(self) -> Total:
        return Total.zero()

    def measure(self, batch: Batch) -> Total:
        return batch.reduce(sums=[itself]).sums[0]

    def merge(self, a: Total, b: Total) -> Total:
        return a + b

    def compute(self, state: Total) -> Total:
        return state


def require_integers(numbers: Array, remedy: str = "") -> None:
    if numbers.dtype.kind not in "biu":
        raise TypeError(
            f"it takes bools and integers, but got {numbers.dtype}. Cast the value with "
            f"astype(int){remedy}."
        )


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Counter(Unordered):
    """The exact total of bools or integers, up to ±2^63, with or without x64 mode.

    It survives resets unless you pass `lifetime=False`, so it can serve as the `step` of a report.
    It refuses floats; use `Sum` for those. A total that reaches an end of its range stays there,
    and is flagged under `"_nonfinite"`.

    >>> metrics = jm.Metrics({"tokens": jm.Counter()}).update({"tokens": jnp.full(5, 10**9)})
    >>> jm.summarize(metrics)
    {'tokens': 5000000000}
    """

    lifetime: bool = dataclasses.field(default=True, kw_only=True)

    flat = False
    on_host = True

    def prepare(self, numbers: Array) -> Array | Count:
        require_integers(numbers, ", or declare Sum(lifetime=True)")
        if numbers.dtype.itemsize < 8 or namespace(numbers) is not np:
            return numbers
        if numbers.dtype.kind == "u" and (numbers >= 2**63).any():
            raise ValueError(f"it holds less than 2^63, but got {numbers.max()}.")
        return Count.of(numbers)  # JAX would cut a host int64 to 32 bits

    def init(self) -> Count:
        return Count.zero()

    def measure(self, batch: Batch) -> Count:
        integers = batch.integers()
        if isinstance(integers, Count) or integers.dtype.itemsize == 8:
            return _wide_sum(integers)
        if integers is batch.values:
            return batch.reduce(counts=[itself]).counts[0]
        return exact_sum(integers)

    def merge(self, a: Count, b: Count) -> Count:
        total = a + b
        overflows = (_is_negative(a) == _is_negative(b)) & (_is_negative(a) != _is_negative(total))
        total = select(overflows, _end_of_range(_is_negative(a)), total)
        return select(a.is_at_an_end(), a, select(b.is_at_an_end(), b, total))

    def compute(self, state: Count) -> Count:
        return state


def _wide_sum(integers: Array | Count) -> Count:
    """The sum of 64-bit integers, word by word, which stops at the ends of the range."""
    words, is_signed = Count.of(integers), isinstance(integers, Count) or integers.dtype.kind == "i"
    lower = exact_sum(words.low)
    upper = exact_sum(words.high.astype(np.int32) if is_signed else words.high) + Count.of(
        lower.high
    )
    fits = upper.high == Count.of(upper.low.astype(np.int32)).high
    return select(fits, Count(lower.low, upper.low), _end_of_range(_is_negative(upper)))


def _is_negative(count: Count) -> Array:
    return count.high >= np.uint32(2**31)


def _end_of_range(is_negative: Array) -> Count:
    """-2^63, or else 2^63 - 1."""
    return select(is_negative, Count.of(np.int64(-(2**63))), Count.of(np.int64(2**63 - 1)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Extreme(Unordered):
    """The maximum of `_sign` times the values. Observations are finite, so -inf means none."""

    _sign = 1.0
    flat = False
    on_host = True

    def init(self) -> Array:
        return np.full((), -np.inf, float_dtype())

    def measure(self, batch: Batch) -> Array:
        return batch.reduce(maxima=[lambda x: x if self._sign > 0 else -x]).maxima[0]

    def merge(self, a: Array, b: Array) -> Array:
        return namespace(a, b).maximum(a, b)

    def compute(self, state: Array) -> Array:
        return namespace(state).where(state == -np.inf, np.nan, self._sign * state)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Max(_Extreme):
    """The largest observation since the last reset, or NaN if there were none.

    With `lifetime=True`, it is the largest of the whole run.

    >>> jm.summarize(jm.Metrics({"best": jm.Max()}).update({"best": jnp.array([1.0, 4.0])}))
    {'best': 4.0}
    """


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Min(_Extreme):
    """The smallest observation since the last reset, or NaN if there were none.

    With `lifetime=True`, it is the smallest of the whole run.

    >>> jm.summarize(jm.Metrics({"worst": jm.Min()}).update({"worst": jnp.array([1.0, 4.0])}))
    {'worst': 1.0}
    """

    _sign = -1.0
