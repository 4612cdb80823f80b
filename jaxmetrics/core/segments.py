"""Exact reductions of each segment of an array, at a cost in step with the array alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Array, Count, Total, float_dtype
from jaxmetrics.core.reduction import Operands, as_int64, bits_of


def reduce_segments(operands: Operands, codes: Array, segments: int) -> Operands:
    """Arrays of length `segments`. An element whose code is out of range is left out."""
    operands, codes = lax.stop_gradient(operands), codes.astype(np.int32)
    return Operands(
        [_total(x.astype(float_dtype()), codes, segments) for x in operands.floats],
        [_count(x, codes, segments) for x in operands.integers],
        [scattered(lax.scatter_max, -np.inf, x, codes, segments) for x in operands.maxima],
    )


def scattered(
    scatter: Callable[..., Array], start: float, values: Array, codes: Array, segments: int
) -> Array:
    """Scatters values in their own shape, so that a sharded one is not gathered."""
    axes = lax.ScatterDimensionNumbers((), (0,), (0,))
    empty = jnp.full(segments, np.array(start, values.dtype))
    return scatter(empty, codes[..., None], values, axes, mode="drop")


def _count(integers: Array | Count, codes: Array, segments: int) -> Count:
    with jax.enable_x64(True):
        return Count.of(scattered(lax.scatter_add, 0, as_int64(integers), codes, segments))


def _total(values: Array, codes: Array, segments: int) -> Total:
    """Sums in fixed point, scaled to each segment's largest value, since integers add exactly."""
    dtype, limits = values.dtype, np.finfo(values.dtype)
    sizes = jnp.where(jnp.isnan(values), np.inf, jnp.abs(values))
    largest = scattered(lax.scatter_max, 0, sizes, codes, segments)
    # A power of two within a factor of 4 of it, and the inverse of that, both from their bits.
    exponent = bits_of(jnp.clip(largest, limits.tiny, 1 / limits.tiny)) >> limits.nmant
    unit, inverse = (
        lax.bitcast_convert_type(x << limits.nmant, dtype)
        for x in (exponent, 2 * (limits.maxexp - 1) - exponent)
    )
    headroom = (values.size - 1).bit_length()
    digits = 60 - headroom
    rest = jnp.clip(values * inverse.at[codes].get(mode="clip"), -4, 4)
    total = Total.of(jnp.zeros(segments, dtype))
    for shift in range(digits, headroom + limits.nmant + digits, digits):
        whole = jnp.round(rest * 2.0**digits)
        rest = rest * 2.0**digits - whole
        with jax.enable_x64(True):
            summed = scattered(lax.scatter_add, 0, whole.astype(np.int64), codes, segments)
            high = summed.astype(dtype)
            low = (summed - high.astype(np.int64)).astype(dtype)
        total += Total(high * 2.0**-shift, low * 2.0**-shift)
    scale = jnp.where(jnp.isinf(largest), largest, unit)  # a product that overflowed
    return Total(total.high * scale, total.low * scale) + Total.of(jnp.zeros(segments, dtype))
