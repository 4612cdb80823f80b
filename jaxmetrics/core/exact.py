"""Counts and sums that stay right in 32-bit arithmetic, each held as two words.

`Total` works on NumPy arrays and Python floats as well as JAX's arrays, so that host loggers can
run the same statistics in float64 without a device.
"""

import math
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

Array = jax.Array | np.ndarray
Tree = TypeVar("Tree")

# NumPy takes a microsecond for each of these, which would be most of a host logger's time.
_FLOATS = types.SimpleNamespace(
    isfinite=math.isfinite,
    isinf=math.isinf,
    isnan=math.isnan,
    sign=lambda x: float(np.sign(x)),
    where=lambda condition, chosen, other: float(chosen if condition else other),
    zeros_like=lambda x: 0.0,
)


def float_dtype() -> np.dtype:
    """JAX's default float: float32, or float64 in x64 mode."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def as_floats(array: Array) -> Array:
    """The numbers in JAX's default float."""
    if array.dtype == float_dtype():
        return array
    with np.errstate(over="ignore"):  # too large a host value becomes inf, and is counted
        return array.astype(float_dtype())


def is_half(array: Array) -> bool:
    return array.dtype in (jnp.bfloat16, np.float16)


def namespace(*arrays: ArrayLike) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _arithmetic(a: ArrayLike, b: ArrayLike = 0.0) -> Any:
    """`namespace`, or a quicker stand-in for plain floats."""
    return _FLOATS if type(a) is float and type(b) is float else namespace(a, b)


def select(condition: Array, chosen: Tree, other: Tree) -> Tree:
    """`where`, over two pytrees."""
    return jax.tree.map(
        lambda a, b: namespace(condition, a, b).where(condition, a, b), chosen, other
    )


def divide(numerator: Array, denominator: Array) -> Array:
    """A quotient that is NaN over zero, and infinite if either side has overflowed."""
    if type(numerator) is type(denominator) is np.ndarray:  # most reads meet no special case
        is_ordinary = np.logical_and(np.isfinite(numerator) & np.isfinite(denominator), denominator)
        if np.count_nonzero(is_ordinary) == is_ordinary.size:
            return numerator / denominator
    xp = _arithmetic(numerator, denominator)
    overflowed = xp.isinf(numerator) | xp.isinf(denominator)
    dividend = xp.where(
        overflowed & (numerator < 0), -np.inf, xp.where(overflowed, np.inf, numerator)
    )
    divisor = xp.where(overflowed, xp.sign(denominator), denominator)
    return dividend / xp.where(denominator == 0, np.nan, divisor)


def power_of_two_below(sizes: jax.Array) -> jax.Array:
    """Rounds sizes down to a power of two, within the range in which its inverse is a float too."""
    limits = np.finfo(sizes.dtype)
    bits = jnp.clip(sizes, limits.tiny, 1 / limits.tiny).view(f"i{sizes.dtype.itemsize}")
    return (bits >> limits.nmant << limits.nmant).view(sizes.dtype)


def _on_rounded(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        numbers = [x.rounded() if isinstance(x, _TwoWords) else x for x in (self, *others)]
        return operation(*numbers[:: -1 if reflected else 1])

    return method


class _TwoWords:
    """Acts as its rounded value in any arithmetic but its own, so a result can be built upon."""

    __array_priority__ = 200  # above JAX's and NumPy's arrays, whose operators then defer to these

    def rounded(self) -> Array:
        raise NotImplementedError

    __jax_array__, __float__ = _on_rounded(jnp.asarray), _on_rounded(float)
    __neg__, __abs__ = _on_rounded(operator.neg), _on_rounded(abs)
    __mul__ = __rmul__ = _on_rounded(operator.mul)
    __radd__, __sub__ = map(_on_rounded, (operator.add, operator.sub))
    __truediv__, __pow__ = map(_on_rounded, (operator.truediv, operator.pow))
    __gt__, __ge__, __lt__, __le__ = map(
        _on_rounded, (operator.gt, operator.ge, operator.lt, operator.le)
    )
    __rsub__ = _on_rounded(operator.sub, reflected=True)
    __rtruediv__ = _on_rounded(operator.truediv, reflected=True)
    __rpow__ = _on_rounded(operator.pow, reflected=True)


@struct.dataclass
class Count(_TwoWords):
    """A 64-bit integer, or an array of them, that needs no x64 mode. It is two uint32 words.

    Adding or subtracting two counts gives an exact `Count`. In other arithmetic a count acts as its
    `rounded()` float, so write `count + Count.of(1)` and not `count + 1`. If `compute` returns a
    count, `summarize` gives an exact integer.

    >>> int(jm.protocol.Count.of(jnp.uint32(2**32 - 1)) + jm.protocol.Count.of(1))
    4294967296
    """

    low: Array
    high: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...] = ()) -> "Count":
        """Zeros."""
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    @classmethod
    def of(cls, integers: "ArrayLike | Count") -> "Count":
        """A count for each of these bools or integers. To sum them, use `exact_sum`."""
        if isinstance(integers, Count):
            return integers
        xp = namespace(integers)
        array = xp.asarray(integers)
        low = array.astype(np.uint32)
        if array.dtype.itemsize == 8:
            return cls(low, (array >> 32).astype(np.uint32))
        if array.dtype.kind == "i":
            return cls(low, (array.astype(np.int32) >> 31).astype(np.uint32))
        return cls(low, xp.zeros_like(low))

    @classmethod
    def nearest(cls, floats: Array) -> "Count":
        """Rounds floats, element by element."""
        xp = namespace(floats)
        high, low = xp.divmod(xp.abs(xp.round(floats)), 2.0**32)
        size = cls(low.astype(np.uint32), high.astype(np.uint32))
        return select(floats < 0, cls.of(0) - size, size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each word."""
        return self.low.shape

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Count):
            return self.__radd__(other)
        low = self.low + other.low
        return Count(low, self.high + other.high + (low < other.low).astype(np.uint32))

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Count):
            return super().__sub__(other)
        borrow = (self.low < other.low).astype(np.uint32)
        return Count(self.low - other.low, self.high - other.high - borrow)

    def __lt__(self, other: Any) -> Array:
        """Compares exactly with a count, if neither is negative."""
        if not isinstance(other, Count):
            return super().__lt__(other)
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def __int__(self) -> int:
        return int(self.exact())

    def is_at_an_end(self) -> Array:
        """Whether it is -2^63 or 2^63 - 1, where a `Counter` stops."""
        is_least = (self.high == np.uint32(2**31)) & (self.low == 0)
        return is_least | ((self.high == np.uint32(2**31 - 1)) & (self.low == np.uint32(2**32 - 1)))

    def as_total(self, at_most: int = 2**63) -> "Total":
        """A count that is not negative as a `Total`, more cheaply if it is known to be small."""
        dtype = float_dtype()
        if at_most <= 2**24:
            return Total.of(self.low.astype(dtype))
        upper, lower = (self.low & np.uint32(bits) for bits in (0xFFFF0000, 0xFFFF))
        words = Total.of(self.high.astype(dtype) * 2.0**32) + Total.of(upper.astype(dtype))
        return words + Total.of(lower.astype(dtype))

    def rounded(self) -> Array:
        """The nearest default float."""
        # Reading the low word as signed keeps small negative numbers exact.
        low = self.low.astype(np.int32)
        high = self.high.astype(np.int32).astype(float_dtype()) + (low < 0).astype(float_dtype())
        return high * 2.0**32 + low.astype(float_dtype())

    def exact(self) -> np.ndarray:
        """The int64 value, on the host."""
        return np.asarray(self.high, np.int64) << 32 | np.asarray(self.low, np.int64)


@struct.dataclass
class Total(_TwoWords):
    """A sum that keeps its own rounding error, or an array of such sums.

    `high` is the rounded sum, and `low` is what rounding left out. Adding two totals gives a
    `Total`, with twice a float's digits. In other arithmetic, even subtraction, a total acts as its
    `rounded()` float, so write `total + Total.of(x)` and not `total + x`. If `compute` returns a
    total, `summarize` gives it in float64.

    >>> total = jm.protocol.Total.of(jnp.float32(2**24)) + jm.protocol.Total.of(jnp.float32(1))
    >>> float(total.exact())
    16777217.0
    """

    high: Array
    low: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...] = ()) -> "Total":
        """Zeros."""
        # A view takes no memory, so a state that is too large can be refused before it exists.
        zeros = np.broadcast_to(np.zeros((), float_dtype()), shape)
        return cls(zeros, zeros) if zeros.ndim else cls(zeros.copy(), zeros.copy())

    @classmethod
    def of(cls, values: "Array | Total") -> "Total":
        """A total for each of these floats. To sum them, use `exact_sum`."""
        if isinstance(values, Total):
            return values
        return cls(values, _arithmetic(values).zeros_like(values))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Total):
            return self.__radd__(other)
        xp = _arithmetic(self.high, other.high)
        plain = self.high + other.high
        taken = plain - self.high
        error = (self.high - (plain - taken)) + (other.high - taken) + (self.low + other.low)
        high = plain + error
        low = error - (high - plain)
        # After an overflow the error terms are NaN, which would read as "no data".
        finite = xp.isfinite(high)
        overflow = xp.where(xp.isnan(plain), np.inf, plain)
        return Total(xp.where(finite, high, overflow), xp.where(finite, low, 0))

    def times(self, power_of_two: Array | float) -> "Total":
        """The product with a power of two, which keeps all digits."""
        return Total(self.high * power_of_two, self.low * power_of_two)

    def decayed(self, keep: Array | float, lose: Array | float) -> "Total":
        """The total times `keep`, where `lose` is `1 - keep` computed without rounding.

        A factor near 1 is applied as a subtraction, since its rounding would compound.
        """
        xp = _arithmetic(self.high, keep)
        gentle = (keep > 0.5) & xp.isfinite(self.high)
        factor = xp.where(gentle, -lose, keep)
        start = Total(xp.where(gentle, self.high, 0), xp.where(gentle, self.low, 0))
        return start + Total(xp.where(keep == 0, 0, self.high) * factor, self.low * factor)

    def rounded(self) -> Array:
        """The nearest default float."""
        return self.high + self.low

    def exact(self) -> np.ndarray:
        """The float64 value, on the host."""
        return np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64)
