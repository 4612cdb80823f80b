"""A TPU's forms, which need no float64, and so also serve any other back end.

It sums in two words. It scatters one element at a time, so where it can, it counts by a product of
one-hot matrices, or tests each element for every group.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Count, Total
from jaxmetrics.core.reductions import gpu
from jaxmetrics.core.reductions.operands import (
    Axes,
    Elementwise,
    Operands,
    fits_a_word,
    is_flags,
    opaque,
)
from jaxmetrics.core.reductions.scatters import counted_in_parts, tested

_LARGE = 2**14  # elements, above which it must not scatter them all
# With more groups than these, tests and products would take longer than the scatter.
_MOST_TESTED_GROUPS = 2**16
_MOST_MULTIPLIED_GROUPS = 2**20


def reduce_elementwise(elementwise: Elementwise, arrays: Any, axes: Axes) -> Operands:
    """One pass in two-word arithmetic, which is right in whatever order the compiler adds."""

    def combine(a: Operands, b: Operands) -> Operands:
        def join(step: Callable[..., Any], *trees: Any) -> Any:
            return jax.tree.map(step, *trees, is_leaf=lambda x: isinstance(x, Count | Total))

        sums, counts = join(operator.add, (a.sums, a.counts), (b.sums, b.counts))
        return Operands(sums, counts, join(lax.max, a.maxima, b.maxima))

    def one_pass(operands: Operands) -> Operands:
        words = operands.map(
            sums=Total.of,
            counts=lambda x: x.astype(np.uint32) if fits_a_word(x) else Count.of(x),
        )
        starts = jax.tree.map(lambda x: np.zeros((), x.dtype), words)
        starts = starts.map(maxima=lambda x: np.array(-np.inf, x.dtype))
        first = jax.tree.leaves(words)[0]
        found = lax.reduce(words, opaque(starts), combine, axes or tuple(range(first.ndim)))
        return found.map(counts=Count.of)

    return elementwise(arrays).ready().reduced_as_sums(one_pass)


def reduce_groups(operands: Operands, codes: jax.Array, groups: int) -> Operands:
    if codes.size <= _LARGE or groups > _MOST_MULTIPLIED_GROUPS:
        return gpu.reduce_groups(operands, codes, groups)
    found = operands.map(counts=lambda x: None if is_flags(x) else x)
    if jax.tree.leaves(found):
        by_tests = functools.partial(tested, reduce_elementwise)
        form = by_tests if groups <= _MOST_TESTED_GROUPS else gpu.reduce_groups
        found = form(found, codes, groups)
    counts = jax.tree.map(
        lambda given, summed: _multiplied(given, codes, groups) if is_flags(given) else summed,
        operands.counts,
        found.counts,
        is_leaf=lambda x: isinstance(x, Count),
    )
    return found._replace(counts=counts)


def _multiplied(flags: jax.Array, codes: jax.Array, groups: int) -> Count:
    """Counts by code. With the groups laid out in a grid, that is one-hot rows times columns."""
    bits = (groups - 1).bit_length() // 2
    height, width = math.ceil(groups / 2**bits), 2**bits

    def count(codes: jax.Array) -> jax.Array:
        rows = jax.nn.one_hot(codes >> bits, height, dtype=np.int8)
        columns = jax.nn.one_hot(codes & (width - 1), width, dtype=np.int8)
        axes = tuple(range(codes.ndim))
        grid = lax.dot_general(
            rows, columns, ((axes, axes), ((), ())), preferred_element_type=np.int32
        )
        return grid.reshape(-1)[:groups]

    return counted_in_parts(count, jnp.where(flags, codes, groups), groups)
