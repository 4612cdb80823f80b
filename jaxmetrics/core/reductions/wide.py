"""Reduces in 64 bits, as CPUs and GPUs do. Call all of this under `jax.enable_x64`.

A pass is one `lax.reduce` of several operands, because XLA fuses into such a reduction whatever
computes them. Ahead of a plain `sum` it would write them to memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Count, Total
from jaxmetrics.core.reductions.operands import SCALES, Operands, Squares, fits_a_word, opaque


class Strand(NamedTuple):
    """One operand of a pass: how two of its elements join, and what becomes of the result."""

    array: jax.Array
    finish: Callable[[jax.Array], Any]
    step: Callable[[jax.Array, jax.Array], jax.Array] = lax.add
    start: Any = 0


def strands_of(
    operands: Operands, maximum: Callable[[jax.Array], Strand]
) -> tuple[list[Strand], Callable[[Sequence[jax.Array]], Operands]]:
    """A strand for each operand, and a function that makes the results of the reduced strands."""

    def total(floats: jax.Array | Total) -> Strand:
        dtype = jax.tree.leaves(floats)[0].dtype
        return Strand(as_float64(floats), functools.partial(in_two_words, dtype=dtype), lax.add)

    def count(integers: jax.Array | Count) -> Strand:
        if isinstance(integers, Count) or not fits_a_word(integers):
            return Strand(as_int64(integers), Count.of)
        return Strand(integers.astype(np.uint32), Count.of)

    def squares(floats: jax.Array) -> Strand:
        def at_each_scale(wide: jax.Array) -> Squares:
            return Squares(*(Total.of((wide * by**2).astype(floats.dtype)) for by in SCALES))

        return Strand(lax.square(as_float64(floats)), at_each_scale)

    def finish(reduced: Sequence[jax.Array]) -> Operands:
        results = [strand.finish(x) for strand, x in zip(strands, reduced, strict=True)]
        return jax.tree.unflatten(structure, results)

    wide = operands.map(sums=total, counts=count, maxima=maximum, squares=squares)
    strands, structure = jax.tree.flatten(wide, lambda node: isinstance(node, Strand))
    return strands, finish


def reducer(strands: Sequence[Strand]) -> tuple[list[jax.Array], list[Any], Callable[..., Any]]:
    """The first three arguments of `lax.reduce` and `lax.reduce_window`."""
    steps = [strand.step for strand in strands]  # the jaxpr keeps `combine`, so it holds no tracer

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [step(x, y) for step, x, y in zip(steps, a, b, strict=True)]

    arrays = [strand.array for strand in strands]
    starts = [np.array(strand.start, strand.array.dtype) for strand in strands]
    return arrays, opaque(starts), combine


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
