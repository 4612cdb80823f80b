"""A CPU's forms.

Its compiler vectorizes a reduction only if that has at most one float operation. So each float sum
gets a pass, and maxima are taken of integers that sort as the floats do.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import most_shards
from jaxmetrics.core.exact import Total, float_dtype
from jaxmetrics.core.reductions.operands import (
    Axes,
    Elementwise,
    Operands,
    as_sortable,
    from_sortable,
)
from jaxmetrics.core.reductions.scatters import Cells
from jaxmetrics.core.reductions.wide import Strand, as_float64, in_two_words, reducer, strands_of

_ONE_THREAD = 2**17  # elements, which are too few to share out
_ROWS = 64  # partial results, which the threads share out
_MOST_STRANDS = 12  # with more in one pass, XLA stores the arrays that they share
_PARTS = 8  # of a large scatter, for each element of which XLA stores several words
_WORTH_PARTS = 2**18  # elements; each part has a table, which devices must exchange


def reduce_elementwise(elementwise: Elementwise, arrays: Any, axes: Axes) -> Operands:
    if axes is None:
        arrays = jax.tree.map(functools.partial(_in_rows, devices=most_shards(arrays)), arrays)
    operands = elementwise(arrays).ready()
    with jax.enable_x64(True):
        strands, finish = strands_of(operands, _maximum)
        found: dict[int, jax.Array] = {}
        for places in _passes(strands):
            found.update(zip(places, _one_pass([strands[at] for at in places], axes), strict=True))
        return finish([found[at] for at in range(len(strands))])


def _in_rows(array: jax.Array, devices: int) -> jax.Array:
    """The array with a short first axis, in a way that cuts through no device's shard."""
    if array.size <= _ONE_THREAD:
        return array
    if devices == 1:
        return array.reshape(math.gcd(array.size, _ROWS), -1)
    length, *rest = (size for size in array.shape if size > 1)
    rows = math.gcd(length, math.lcm(devices, _ROWS))
    return array.reshape(rows, length // rows, *rest)


def _passes(strands: Sequence[Strand]) -> list[list[int]]:
    """Which strands share each pass. Every float sum after the first has its own."""
    later_sums = [at for at, strand in enumerate(strands) if strand.array.dtype == np.float64][1:]
    others = [at for at in range(len(strands)) if at not in later_sums]
    shared = [others[at : at + _MOST_STRANDS] for at in range(0, len(others), _MOST_STRANDS)]
    return shared + [[at] for at in later_sums]


def _maximum(floats: jax.Array) -> Strand:
    ranks, finish = as_sortable(floats), functools.partial(from_sortable, dtype=floats.dtype)
    return Strand(ranks, finish, lax.max, np.iinfo(ranks.dtype).min)


def _one_pass(strands: Sequence[Strand], axes: Axes) -> list[jax.Array]:
    """The sum itself: `lax.reduce` combines each strand by its `step`, which for a sum adds."""
    # XLA would make a plain reduction of one with a single live result, so zeros go along.
    zeros = strands[0]._replace(array=jnp.zeros_like(strands[0].array, np.int32), step=lax.add)
    arrays, starts, combine = reducer([*strands, zeros._replace(start=0)])
    if axes is None and arrays[0].size > _ONE_THREAD:  # each row first, then the rows' results
        arrays = lax.reduce(arrays, starts, combine, tuple(range(1, arrays[0].ndim)))
    first, *others, zero = lax.reduce(arrays, starts, combine, axes or tuple(range(arrays[0].ndim)))
    return [first + zero.astype(first.dtype), *others]


def reduce_groups(operands: Operands, codes: jax.Array, groups: int) -> Operands:
    cells, dtype = Cells(codes, groups), float_dtype()

    def total(floats: jax.Array | Total) -> Total:
        with jax.enable_x64(True):
            return in_two_words(cells.sum(as_float64(floats)), dtype)

    count = functools.partial(cells.count, parts=_PARTS if codes.size > _WORTH_PARTS else 1)
    return operands.map(sums=total, counts=count, maxima=cells.maximum)
