"""Exact reductions by code, as scatters into a table with a cell for each group.

A GPU makes each scattered element an atomic operation, and atomics on one address take turns. So
there the table has many copies, an element picks its copy by its position, and the copies are
reduced afterwards. Only integers are scattered there, since some versions of XLA turn an atomic on
floats into a loop that is a thousand times slower.

Values are scattered in their own shape, so that a sharded one is not gathered: each device fills a
table of its own, and only the tables are exchanged. `grouping` decides when to come here.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import most_shards, varying_like
from jaxmetrics.core.exact import Array, Count, Total
from jaxmetrics.core.reductions.reduction import (
    as_float64,
    as_int64,
    as_sortable,
    bits_of,
    from_sortable,
    in_two_words,
)

_MOST_CELLS = 2**20  # in all copies together; devices exchange this many, and a cache holds them
_MOST_COPIES = 2**12
_ELEMENTS_PER_CELL = 4  # with fewer, clearing and summing the copies would cost what they save
_CPU_PARTS = 8
_WORTH_PARTS = 2**18  # elements; each part has a table, which devices must exchange


@dataclasses.dataclass(frozen=True)
class Cells:
    """Where each element goes.

    Attributes:
        codes: From 0 to `groups`. The last one is a spare cell for elements that are left out,
            since `checkify` would report an index out of range as the user's fault.
        copies: A power of two.
    """

    codes: Array
    groups: int
    copies: int = 1

    @classmethod
    def with_copies(cls, codes: Array, groups: int) -> "Cells":
        """As many copies of the table as are worth their cost on a GPU."""
        cells = min(codes.size // most_shards(codes) // _ELEMENTS_PER_CELL, _MOST_CELLS)
        copies = min(max(cells // (groups + 1), 1), _MOST_COPIES)
        return cls(codes, groups, 2 ** (copies.bit_length() - 1))

    def count(self, integers: Array | Count, sparing_memory: bool = False) -> Count:
        """The sum of bools or integers in each group.

        A CPU stores several words for each scattered element, so `sparing_memory` takes bools a
        part at a time.
        """
        if isinstance(integers, Count) or integers.dtype != bool:
            with jax.enable_x64(True):
                return Count.of(self._sum(as_int64(integers)))

        def count_part(codes: Array) -> Array:
            return Cells(codes, self.groups, self.copies)._sum(jnp.ones_like(codes, np.uint32))

        narrow = np.uint16 if self.groups < 2**16 else np.uint32
        codes = jnp.where(integers, self.codes, self.groups).astype(narrow)
        parts = _CPU_PARTS if sparing_memory and codes.size > _WORTH_PARTS else 1
        return counted_in_parts(count_part, codes, self.groups, parts)

    def maximum(self, floats: Array) -> Array:
        """The largest float in each group, or -inf."""
        lowest = as_sortable(jnp.full((), -np.inf, floats.dtype))
        ranks = self._scattered(lax.scatter_max, lowest, as_sortable(floats))
        return from_sortable(ranks.max(axis=0), floats.dtype)

    def total_in_float64(self, floats: Array | Total) -> Total:
        """The sum of floats in each group, on a CPU."""
        dtype = jax.tree.leaves(floats)[0].dtype
        with jax.enable_x64(True):
            return in_two_words(self._sum(as_float64(floats)), dtype)

    def total_in_fixed_point(self, floats: Array | Total) -> Total:
        """The sum of floats in each group, as integers in units of the group's largest value."""
        words = jax.tree.leaves(floats)
        dtype, limits = words[0].dtype, np.finfo(words[0].dtype)
        largest = self.maximum(jnp.where(jnp.isnan(words[0]), np.inf, jnp.abs(words[0])))
        # A power of two within a factor of 4 of it, and the inverse of that, both from their bits.
        exponent = bits_of(jnp.clip(largest, limits.tiny, 1 / limits.tiny)) >> limits.nmant
        unit, inverse = (
            lax.bitcast_convert_type(x << limits.nmant, dtype)
            for x in (exponent, 2 * (limits.maxexp - 1) - exponent)
        )
        headroom = (self.codes.size - 1).bit_length()
        digits = 60 - headroom
        inverses = jnp.pad(inverse, (0, 1)).at[self.codes].get(mode="promise_in_bounds")
        rests = [jnp.clip(word * inverses, -4, 4) for word in words]
        total = zero = Total.of(jnp.zeros(self.groups, dtype))
        for shift in range(digits, headroom + limits.nmant + digits, digits):
            wholes = [jnp.round(rest * 2.0**digits) for rest in rests]
            rests = [rest * 2.0**digits - x for rest, x in zip(rests, wholes, strict=True)]
            with jax.enable_x64(True):
                summed = self._sum(sum(whole.astype(np.int64) for whole in wholes))
                high = summed.astype(dtype)
                low = (summed - high.astype(np.int64)).astype(dtype)
            total += Total(high * 2.0**-shift, low * 2.0**-shift)
        scale = jnp.where(largest == np.inf, np.inf, unit)  # a product that overflowed
        return Total(total.high * scale, total.low * scale) + zero

    def _sum(self, values: Array) -> Array:
        copies = self._scattered(lax.scatter_add, np.zeros((), values.dtype), values)
        return copies.sum(axis=0, dtype=values.dtype) if self.copies > 1 else copies[0]

    def _scattered(self, scatter: Callable[..., Array], start: Array, values: Array) -> Array:
        """The tables, shaped `[copies, groups]`."""
        cells, size = self.codes, self.groups + 1
        if self.copies > 1:
            cells = cells.astype(np.int32) + size * _position(cells.shape, self.copies)
        axes = lax.ScatterDimensionNumbers((), (0,), (0,))
        empty = jnp.full(self.copies * size, start)
        table = scatter(empty, cells[..., None], values, axes, mode="promise_in_bounds")
        return table.reshape(self.copies, size)[:, :-1]


def _position(shape: tuple[int, ...], period: int) -> Array:
    """Each element's place in row-major order, modulo a power of two."""
    strides = (math.prod(shape[axis + 1 :]) % period for axis in range(len(shape)))
    steps = (
        lax.broadcasted_iota(np.int32, shape, axis) * stride
        for axis, stride in enumerate(strides)
        if stride
    )
    return sum(steps) & (period - 1)


def counted_in_parts(
    count: Callable[[Array], Array], codes: Array, groups: int, parts: int = 1
) -> Count:
    """Adds what `count` finds in each part of the codes, with too few in a part to fill a word."""
    parts *= 2 * (codes.size >> 31) + 1
    if parts == 1:
        return Count.of(count(codes))
    # The longest axis is cut within each device's shard, and padded with the code that is left out.
    axis = int(np.argmax(codes.shape))
    before, after = codes.shape[:axis], codes.shape[axis + 1 :]
    shards = math.gcd(codes.shape[axis], most_shards(codes))
    codes = codes.reshape(*before, shards, -1, *after)
    widths = [(0, -size % parts * (at == axis + 1)) for at, size in enumerate(codes.shape)]
    codes = jnp.pad(codes, widths, constant_values=groups)
    codes = codes.reshape(*before, shards, parts, -1, *after)

    def add_part(at: Array, counts: Count) -> Count:
        part = lax.dynamic_index_in_dim(codes, at, axis + 1, keepdims=False)
        return counts + Count.of(count(part))

    return lax.fori_loop(0, parts, add_part, varying_like(Count.zero((groups,)), codes))
