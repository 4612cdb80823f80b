"""Finds the smallest few rows of a table whose columns are large arrays, sharded in any way.

`lax.top_k` would gather a sharded array onto every device, and it orders by one column only. Here
the table is cut into small blocks, each of which lies on one device, and one pass finds every
block's smallest row. The k smallest rows of all must be in the k blocks with the smallest of those.
So only the blocks' smallest rows, and then the k chosen blocks, are fetched and sorted.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import most_shards
from jaxmetrics.core.exact import Array

_FEW = 64  # rows, which are sorted as they are


def smallest(columns: Sequence[Array], k: int) -> list[Array]:
    """The first `k` rows in sorted order, or all if there are fewer. Later columns break ties.

    Args:
        columns: Arrays of one shape, with an element for each row. None holds a NaN.
        k: How many rows to find.
    """
    # With blocks of √(n/k) rows, there are √(nk) blocks to choose among and as many rows to fetch.
    return _smallest(columns, k, max(_FEW, 4 * k, 2 * math.isqrt(columns[0].size * k)))


def _smallest(columns: Sequence[Array], k: int, most_sorted: int) -> list[Array]:
    size = columns[0].size
    if size > most_sorted:
        blocks = [_in_blocks(x, math.isqrt(size // k), most_shards(columns)) for x in columns]
        grid = blocks[0].shape[:-1]
        numbers = lax.iota(np.int32, math.prod(grid)).reshape(grid)
        # Short axes make for narrow blocks, which can be too many to sort in their turn.
        chosen = _smallest([*_smallest_of_each(blocks), numbers], k, most_sorted)[-1]
        columns = [each[jnp.unravel_index(chosen, grid)] for each in blocks]
    ordered = lax.sort([jnp.ravel(column) for column in columns], num_keys=len(columns))
    return [column[:k] for column in ordered]


def _in_blocks(column: Array, width: int, devices: int) -> Array:
    """The column with a new last axis of at most `width` rows that are neighbours on one device."""
    # A trace cannot see how an axis is sharded, so each is taken to be cut as finely as it can be.
    local = [length // math.gcd(length, devices) for length in column.shape]
    if max(local) == 1:  # a block then has to span devices, which only exchange its smallest row
        return jnp.moveaxis(column, int(np.argmax(column.shape)), -1)
    axis = int(np.argmax(local))
    width, before, after = min(width, local[axis]), column.shape[:axis], column.shape[axis + 1 :]
    shards = column.reshape(*before, -1, local[axis], *after)
    padding = [(0, -local[axis] % width * (at == axis + 1)) for at in range(shards.ndim)]
    padded = jnp.pad(shards, padding, constant_values=_last(column.dtype))
    return jnp.moveaxis(padded.reshape(*before, -1, width, *after), axis + 1, -1)


def _smallest_of_each(blocks: Sequence[Array]) -> list[Array]:
    """Each block's smallest row, a column at a time among the rows that are still tied."""
    found: list[Array] = []
    tied = jnp.ones(blocks[0].shape, bool)
    for column in blocks:
        found.append(jnp.where(tied, column, _last(column.dtype)).min(axis=-1))
        tied &= column == found[-1][..., None]
    return found


def _last(dtype: np.dtype) -> Array:
    """The number that sorts after all others."""
    return np.array(np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
