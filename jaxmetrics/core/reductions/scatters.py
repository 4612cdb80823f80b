"""Reductions by code: scatters into a table with a cell for each group, or a test for each group.

Values are scattered in their own shape, so that a sharded one is not gathered: each device fills
tables of its own, and only their sum is exchanged.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import most_shards, varying_like
from jaxmetrics.core.exact import Count
from jaxmetrics.core.reductions.operands import (
    Axes,
    Elementwise,
    Operands,
    as_sortable,
    from_sortable,
    is_flags,
)
from jaxmetrics.core.reductions.wide import as_int64


def tested(
    reduce: Callable[[Elementwise, Operands, Axes], Operands],
    operands: Operands,
    codes: jax.Array,
    groups: int,
) -> Operands:
    """Tests every element for every group. That costs their product, but needs no scatter."""

    def one_group(code: jax.Array) -> Operands:
        def members(tree: Any, otherwise: float = 0) -> Any:
            return jax.tree.map(
                lambda x: jnp.where(codes == code, x, np.array(otherwise, x.dtype)), tree
            )

        own = operands.map(sums=members, counts=members, maxima=lambda x: members(x, -np.inf))
        return reduce(lambda x: x, own, None)

    return jax.vmap(one_group)(lax.iota(np.int32, groups))


@dataclasses.dataclass(frozen=True)
class Cells:
    """Where each element goes.

    Attributes:
        codes: From 0 to `groups`, which is the code of elements that are left out.
        lanes: A power of two. Each cell has so many copies side by side, which elements take in
            turn.
        blocks: If given, each axis is cut into so many blocks, and each block has a table. The
            tables are then sharded as the value is.
    """

    codes: jax.Array
    groups: int
    lanes: int = 1
    blocks: tuple[int, ...] = ()

    def count(self, integers: jax.Array | Count, parts: int = 1) -> Count:
        """The sum of bools or integers in each group. Bools are taken a part at a time."""
        if isinstance(integers, Count) or not is_flags(integers):
            with jax.enable_x64(True):
                return Count.of(self.sum(as_int64(integers)))

        def count_part(codes: jax.Array) -> jax.Array:
            blocks = self.blocks if codes.shape == self.codes.shape else (1,) * codes.ndim
            part = Cells(codes, self.groups, self.lanes, self.blocks and blocks)
            return part.sum(jnp.ones_like(codes, np.uint32))

        narrow = np.uint16 if self.groups < 2**16 else np.uint32
        codes = jnp.where(integers, self.codes, self.groups).astype(narrow)
        return counted_in_parts(count_part, codes, self.groups, parts)

    def maximum(self, floats: jax.Array) -> jax.Array:
        """The largest float in each group, or -inf."""
        lowest = as_sortable(np.array(-np.inf, floats.dtype))
        copies = self._scattered(lax.scatter_max, lowest, as_sortable(floats))
        return from_sortable(copies.max(axis=(*range(copies.ndim - 2), -1)), floats.dtype)

    def sum(self, values: jax.Array) -> jax.Array:
        copies = self._scattered(lax.scatter_add, 0, values)
        return copies.sum((*range(copies.ndim - 2), -1), values.dtype)

    def _scattered(self, scatter: Callable[..., Any], start: Any, values: jax.Array) -> jax.Array:
        """The tables, shaped `[*blocks, groups, lanes]`."""
        if not self.blocks:
            # A spare cell takes what is left out, which saves a CPU from guessing at a branch.
            axes = lax.ScatterDimensionNumbers((), (0,), (0,))
            empty = jnp.full(self.groups + 1, start, values.dtype)
            table = scatter(empty, self.codes[..., None], values, axes, mode="promise_in_bounds")
            return table[:-1, None]
        # Each axis of tables adds a word to every index, and XLA stores shared indices.
        tables_shape = tuple(blocks for blocks in self.blocks if blocks > 1)
        rank, first = len(tables_shape), len(self.blocks) - 1

        # Left-out elements fall past the end, and cost no atomic. The wrapper hides them from
        # `checkify`, which would report them as the user's fault.
        @_unchecked
        def fill(codes: jax.Array, values: jax.Array) -> jax.Array:
            cells = codes.astype(np.int32) * self.lanes + _position(codes.shape, self.lanes)
            of_blocks = tuple(range(first, first + rank))
            axes = lax.ScatterDimensionNumbers((), (rank,), (rank,), tuple(range(rank)), of_blocks)
            with jax.enable_x64(True):  # which may be off again when `vmap` calls this
                empty = jnp.full((*tables_shape, self.groups * self.lanes), start, values.dtype)
                return scatter(empty, cells[..., None], values, axes, mode="drop")

        tables = fill(self._in_blocks(self.codes), self._in_blocks(values))
        return tables.reshape(*self.blocks, self.groups, self.lanes)

    def _in_blocks(self, array: jax.Array) -> jax.Array:
        """Shaped `[..., *blocks, last]` without blocks of 1, to fill all tables at once."""
        sizes = zip(self.blocks, array.shape, strict=True)
        cut = array.reshape([n for blocks, size in sizes for n in (blocks, size // blocks)])
        *inner, last = range(1, cut.ndim, 2)
        cut = cut.transpose(*inner, *range(0, cut.ndim, 2), last)
        return cut.squeeze([len(inner) + at for at, n in enumerate(self.blocks) if n == 1])


def _unchecked(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def mapped(_: int, batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        return _unchecked(jax.vmap(function, [0 if x else None for x in batched]))(*arrays), True

    return wrapped


def _position(shape: tuple[int, ...], period: int) -> jax.Array:
    """Each element's place in row-major order, modulo a power of two."""
    strides = (math.prod(shape[axis + 1 :]) % period for axis in range(len(shape)))
    steps = (
        lax.broadcasted_iota(np.int32, shape, axis) * stride
        for axis, stride in enumerate(strides)
        if stride
    )
    return sum(steps, jnp.zeros(shape, np.int32)) & (period - 1)


def counted_in_parts(
    count: Callable[[jax.Array], jax.Array], codes: jax.Array, groups: int, parts: int = 1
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

    def add_part(at: jax.Array, counts: Count) -> Count:
        part = lax.dynamic_index_in_dim(codes, at, axis + 1, keepdims=False)
        return counts + Count.of(count(part))

    return lax.fori_loop(0, parts, add_part, varying_like(Count.zero((groups,)), codes))
