"""Reduces in 64 bits, as CPUs and GPUs do. The conversions need `jax.enable_x64`.

A pass is one `lax.reduce` of several operands, because XLA fuses into such a reduction whatever
computes them. Ahead of a plain `sum` it would write them to memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Count, Total, float_dtype
from jaxmetrics.core.reductions.operands import SCALES, Operands, Squares, fits_a_word, opaque


class Strand(NamedTuple):
    """One operand of a pass: how two of its elements join, and what becomes of the result."""

    array: jax.Array
    finish: Callable[[jax.Array], Any]
    step: Callable[[jax.Array, jax.Array], jax.Array] = lax.add
    start: Any = 0


def reduce_wide(
    operands: Operands,
    maximum: Callable[[jax.Array], Strand],
    reduce: Callable[[list[Strand]], Sequence[jax.Array]],
) -> Operands:
    """Has `reduce` turn a strand for each operand into an array for each."""
    dtype = float_dtype()

    def total(wide: jax.Array) -> Total:
        return in_two_words(wide, dtype)

    def at_each_scale(wide: jax.Array) -> Squares:
        return Squares(*(Total.of((wide * scale**2).astype(dtype)) for scale in SCALES))

    with jax.enable_x64(True):
        wide = operands.map(
            sums=lambda x: Strand(as_float64(x), total),
            counts=lambda x: Strand(
                x.astype(np.uint32) if fits_a_word(x) else as_int64(x), Count.of
            ),
            maxima=maximum,
            squares=lambda x: Strand(lax.square(as_float64(x)), at_each_scale),
        )
        strands, structure = jax.tree.flatten(wide, lambda node: isinstance(node, Strand))
        found = [strand.finish(x) for strand, x in zip(strands, reduce(strands), strict=True)]
    return jax.tree.unflatten(structure, found)


def reducer(strands: Sequence[Strand]) -> tuple[list[jax.Array], list[Any], Callable[..., Any]]:
    """The first three arguments of `lax.reduce` and `lax.reduce_window`."""

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [strand.step(x, y) for strand, x, y in zip(strands, a, b, strict=True)]

    arrays = [strand.array for strand in strands]
    starts = [np.array(strand.start, strand.array.dtype) for strand in strands]
    return arrays, opaque(starts, arrays[0]), combine


def as_int64(x: jax.Array | Count) -> jax.Array:
    if isinstance(x, Count):
        return jnp.astype(x.high, np.int64) << 32 | jnp.astype(x.low, np.int64)
    return x.astype(np.int64)


def as_float64(x: jax.Array | Total) -> jax.Array:
    if isinstance(x, Total):
        return jnp.astype(x.high, np.float64) + jnp.astype(x.low, np.float64)
    return x.astype(np.float64)


def in_two_words(total: jax.Array, dtype: np.dtype) -> Total:
    """A float64 sum as a `Total`. One that overflowed both ways is infinite, not NaN."""
    # For a GPU, XLA drops a conversion there and back, which would leave the low word 0.
    limits = np.finfo(dtype)
    rounded = lax.reduce_precision(total, limits.nexp, limits.nmant)
    high, low = rounded.astype(dtype), (total - rounded).astype(dtype)
    high = lax.select(high == high, high, lax.full_like(high, np.inf))
    return Total(high, lax.select(lax.is_finite(high), low, lax.full_like(low, 0)))
