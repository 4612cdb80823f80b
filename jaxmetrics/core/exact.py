"""Counts and sums that stay right in 32-bit arithmetic, each held as two words.

`Total` works on NumPy arrays and Python floats as well as JAX's arrays, so that host loggers can
run the same statistics in float64 without a device.
"""

import math
import types
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

Array = Any  # a JAX array, or a NumPy one on the host
Tree = TypeVar("Tree")

_BLOCK = 8  # a plain float32 sum of this many terms errs by less than 4.2e-7 of their magnitudes
_FLAG_BLOCK = 32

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


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _arithmetic(a: Array, b: Array = 0.0) -> Any:
    """`namespace`, or a quicker stand-in for plain floats."""
    return _FLOATS if type(a) is float and type(b) is float else namespace(a, b)


def select(condition: Array, chosen: Tree, other: Tree) -> Tree:
    """`where`, over two pytrees."""
    return jax.tree.map(
        lambda a, b: namespace(condition, a, b).where(condition, a, b), chosen, other
    )


def divide(numerator: Array, denominator: Array) -> Array:
    """A quotient that is NaN over zero, and infinite if either side has overflowed."""
    xp = _arithmetic(numerator, denominator)
    overflowed = xp.isinf(numerator) | xp.isinf(denominator)
    dividend = xp.where(
        overflowed & (numerator < 0), -np.inf, xp.where(overflowed, np.inf, numerator)
    )
    divisor = xp.where(overflowed, xp.sign(denominator), denominator)
    return dividend / xp.where(denominator == 0, np.nan, divisor)


def in_blocks(vector: Array, size: int) -> Array:
    """A vector as rows of at most `size` elements, padded with zeros."""
    size = min(size, vector.size)
    return jnp.pad(vector, (0, -vector.size % size)).reshape(-1, size)


@struct.dataclass
class Count:
    """A 64-bit two's complement integer in two uint32 words."""

    low: Array
    high: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...] = ()) -> "Count":
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    @classmethod
    def of(cls, integers: Array) -> "Count":
        """Widens bools or integers of any width, element by element."""
        if isinstance(integers, Count):
            return integers
        xp = namespace(integers)
        integers = xp.asarray(integers)
        low = integers.astype(np.uint32)
        if integers.dtype.itemsize == 8:
            return cls(low, (integers >> 32).astype(np.uint32))
        if integers.dtype.kind == "i":
            return cls(low, (integers.astype(np.int32) >> 31).astype(np.uint32))
        return cls(low, xp.zeros_like(low))

    @classmethod
    def sum_of(cls, integers: Array) -> "Count":
        """The exact sum of a vector of fewer than 2^31 bools, integers or counts."""
        if not isinstance(integers, Count) and integers.dtype == bool:
            # Short sums of bytes come first, so that no wide copy of the flags is ever stored.
            partial = in_blocks(integers, _FLAG_BLOCK).sum(axis=1, dtype=jnp.uint8)
            return cls.of(jnp.sum(partial, dtype=jnp.uint32))
        wide = cls.of(integers)
        total = cls(jnp.uint32(0), jnp.sum(wide.high, dtype=jnp.uint32))
        # The low words are summed in digits so narrow that no digit's sum can wrap.
        bits = 32 - (wide.low.size - 1).bit_length()
        for shift in range(0, 32, bits):
            digits = jnp.sum((wide.low >> shift) & np.uint32(2**bits - 1), dtype=jnp.uint32)
            total += cls(digits << shift, digits >> (32 - shift) if shift else jnp.uint32(0))
        return total

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    def __add__(self, other: "Count") -> "Count":
        low = self.low + other.low
        return Count(low, self.high + other.high + (low < other.low).astype(np.uint32))

    def __sub__(self, other: "Count") -> "Count":
        borrow = (self.low < other.low).astype(np.uint32)
        return Count(self.low - other.low, self.high - other.high - borrow)

    def __lt__(self, other: "Count") -> Array:
        """Compares counts that are not negative."""
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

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
class Total:
    """A compensated sum: `high` is the rounded total and `low` what rounding left out."""

    high: Array
    low: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...] = ()) -> "Total":
        return cls(np.zeros(shape, float_dtype()), np.zeros(shape, float_dtype()))

    @classmethod
    def of(cls, values: Array) -> "Total":
        """Widens floats, element by element."""
        return cls(values, _arithmetic(values).zeros_like(values))

    @classmethod
    def sum_of(cls, values: Array) -> "Total":
        """The sum of a vector, whatever order the compiler adds it in."""
        if values.size <= _BLOCK or namespace(values) is np:  # NumPy adds pairwise, in float64
            return cls.of(values.sum())
        blocks = in_blocks(values, _BLOCK).sum(axis=1)
        return jax.lax.reduce(cls.of(blocks), cls.zero(), cls.__add__, (0,))

    def __add__(self, other: "Total") -> "Total":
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

    def decayed(self, keep: Array, lose: Array) -> "Total":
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
