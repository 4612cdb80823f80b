"""A GPU's forms.

All operands share one pass, in float64. That takes two instructions for each element and sum, where
arithmetic in two words takes sixteen, and longer than reading a bfloat16.

XLA gives a reduction that keeps the last axis a tile of shared memory for each operand. With more
than two it fuses nothing into the pass, and with more than five it may fail to compile. So there
each thread first reduces a strip by itself, and the strips' results are reduced one by one.

A scatter is an atomic operation for each element, and atomics on one address take turns. So its
table has many copies. Only integers are scattered, since some versions of XLA turn an atomic on
floats into a loop that is a thousand times slower.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import automatic_shards
from jaxmetrics.core.exact import Total, power_of_two_below
from jaxmetrics.core.reductions.operands import Axes, Elementwise, Operands, bits_of
from jaxmetrics.core.reductions.scatters import Cells
from jaxmetrics.core.reductions.wide import Strand, as_int64, reducer, strands_of

_THREADS = 2**17  # which keep a GPU busy
_SHORTEST_STRIP, _LONGEST_STRIP = 16, 128
_MOST_COPIES = 2**12
_FEW_CELLS = 2**7  # the atomics on so few collide more, so their table gets four times the copies
_MOST_CELLS = 2**23  # in all of a device's copies together, which its cache then holds
_ELEMENTS_PER_CELL = 2  # with fewer, clearing and summing the copies would cost what they save

_FEATURES = contextvars.ContextVar("features", default=1)


@contextlib.contextmanager
def side_by_side(features: int) -> Iterator[None]:
    """Says that the code within is traced under a `vmap` over last axes of so many elements."""
    token = _FEATURES.set(_FEATURES.get() * features)
    try:
        yield
    finally:
        _FEATURES.reset(token)


def reduce_elementwise(elementwise: Elementwise, arrays: Any, axes: Axes) -> Operands:
    """The sum itself: one `lax.reduce`, in which each strand is combined by its own `step`."""
    operands = elementwise(arrays).ready()
    shape = jax.tree.leaves(operands)[0].shape
    axes = axes or tuple(range(len(shape)))
    keeps_last_axis = _FEATURES.get() * math.prod(shape[max(axes, default=0) + 1 :]) > 1
    has_sums = bool(jax.tree.leaves((operands.sums, operands.squares)))
    with jax.enable_x64(True):
        strands, finish = strands_of(
            operands, _maximum_as_bits if keeps_last_axis or has_sums else _maximum
        )
        if keeps_last_axis:
            return finish(_in_strips(strands, axes))
        return finish(lax.reduce(*reducer(strands), axes))


def _maximum(floats: jax.Array) -> Strand:
    return Strand(floats, jnp.asarray, lax.max, -np.inf)


def _maximum_as_bits(floats: jax.Array) -> Strand:
    """XLA allows no two types of float in one pass."""
    dtype = floats.dtype

    def as_floats(bits: jax.Array) -> jax.Array:
        return bits.view(dtype)

    def larger(a: jax.Array, b: jax.Array) -> jax.Array:
        return bits_of(lax.max(as_floats(a), as_floats(b)))

    return Strand(bits_of(floats), as_floats, larger, bits_of(np.array(-np.inf, dtype)))


def _in_strips(strands: Sequence[Strand], axes: tuple[int, ...]) -> list[jax.Array]:
    first = strands[0].array
    wanted = min(max(first.size * _FEATURES.get() // _THREADS, _SHORTEST_STRIP), _LONGEST_STRIP)
    strip = [1] * first.ndim
    for axis in reversed(axes):
        in_a_shard = first.shape[axis] // math.gcd(first.shape[axis], automatic_shards(first))
        room = wanted // math.prod(strip)
        strip[axis] = max(length for length in range(1, room + 1) if in_a_shard % length == 0)
    parts = lax.reduce_window(*reducer(strands), strip, strip, "VALID")
    return [
        x.sum(axes, x.dtype) if strand.step is lax.add else bits_of(strand.finish(x).max(axes))
        for strand, x in zip(strands, parts, strict=True)
    ]


def reduce_groups(operands: Operands, codes: jax.Array, groups: int) -> Operands:
    cells = _with_copies(codes, groups)
    total = functools.partial(_total_in_fixed_point, cells)
    return operands.map(sums=total, counts=cells.count, maxima=cells.maximum)


def _with_copies(codes: jax.Array, groups: int) -> Cells:
    """As many copies of the table as are worth their cost, with each device's apart."""
    devices = automatic_shards(codes)
    cells = min(codes.size // devices // _ELEMENTS_PER_CELL, _MOST_CELLS // _FEATURES.get())
    copies = min(max(cells // groups, 1), _MOST_COPIES * (4 if groups < _FEW_CELLS else 1))
    if copies == 1:
        return Cells(codes, groups)
    # A trace cannot see which axes are sharded, so each is cut as if it were, while there is room.
    blocks = [1] * codes.ndim
    for axis in dict.fromkeys((0, codes.ndim - 1, *range(codes.ndim))):
        cuts = math.gcd(codes.shape[axis], devices)
        blocks[axis] = cuts if cuts * math.prod(blocks) <= copies * devices else 1
    lanes = copies // max(math.prod(blocks) // devices, 1)
    return Cells(codes, groups, 2 ** (lanes.bit_length() - 1), tuple(blocks))


def _total_in_fixed_point(cells: Cells, floats: jax.Array | Total) -> Total:
    """The sum of floats in each group, as integers in units of the group's largest value."""
    words = jax.tree.leaves(floats)
    dtype = words[0].dtype
    largest = cells.maximum(jnp.where(jnp.isnan(words[0]), np.inf, jnp.abs(words[0])))
    unit = power_of_two_below(largest)
    headroom = (cells.codes.size - 1).bit_length()
    digits = 60 - headroom
    inverses = jnp.pad(1 / unit, (0, 1)).at[cells.codes].get(mode="promise_in_bounds")
    rests = [jnp.clip(word * inverses, -4, 4) for word in words]
    total = zero = Total.of(jnp.zeros(cells.groups, dtype))
    for shift in range(digits, headroom + np.finfo(dtype).nmant + digits, digits):
        wholes = [jnp.round(rest * 2.0**digits) for rest in rests]
        rests = [rest * 2.0**digits - x for rest, x in zip(rests, wholes, strict=True)]
        with jax.enable_x64(True):
            summed = cells.sum(functools.reduce(lax.add, map(as_int64, wholes)))
            high = summed.astype(dtype)
            low = (summed - high.astype(np.int64)).astype(dtype)
        total += Total(high, low).times(2.0**-shift)
    return total.times(jnp.where(largest == np.inf, np.inf, unit)) + zero  # inf if it overflowed
