"""Adds a batch to a table of cells: histogram bins, a grid, or a confusion matrix.

The counting is `Batch.reduce`'s. This module only avoids its two wasteful cases: a table so small
that one pass can test for every cell, and one so large that the batch touches hardly any of it.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch, Codes, is_one_of_many, is_weighted
from jaxmetrics.core.exact import Array, Count, Total
from jaxmetrics.core.terms import Term

Table = TypeVar("Table", Count, Total)

_FEW_CELLS = 40  # testing for each costs less than a scatter; a GPU cannot fuse many more tests
_MANY_OBSERVATIONS = 2**14  # with fewer, the tests would cost more to compile than they save
_CELLS_PER_OBSERVATION = 256  # adding to this many costs less than sorting one observation


def tally(table: Table, batch: Batch, cell: Term) -> Table:
    """The table with each valid observation added to its cell, if there is such a cell.

    Args:
        table: A vector. Counts gain one for each observation, and totals gain its weight.
        cell: An elementwise function of the batch's values.
    """
    size = jax.tree.leaves(table)[0].size
    weighs = isinstance(table, Total) and is_weighted(batch)

    def gains(by: Codes) -> Table:
        if weighs:
            return batch.reduce(sums=[_one], by=by).sums[0]  # type: ignore[return-value]
        return like_table(batch.reduce(by=by).count)

    def like_table(counts: Count) -> Table:
        return counts if isinstance(table, Count) else counts.as_total(batch.valid.size)

    if has_few_cells(size, batch) and not weighs:
        tests = [functools.partial(_is_in, cell, n) for n in range(size)]
        return table + like_table(count_where(batch, tests))
    if size <= _CELLS_PER_OBSERVATION * batch.valid.size:
        return table + gains((cell, size))
    # Each cell that was hit is known by its first place in sorted order. Observations that share a
    # cell all write the same new value to it.
    wanted = cell(batch.values).astype(np.int32)
    cells = jnp.clip(wanted, 0, size - 1)
    places = jnp.searchsorted(jnp.sort(cells.reshape(-1)), cells, method="scan_unrolled")
    found = gains((jnp.where(cells == wanted, places, -1), cells.size))
    table = jax.tree.map(jnp.asarray, table)
    new = jax.tree.map(lambda x: x[cells], table) + jax.tree.map(lambda x: x[places], found)
    # The barrier has both words read before either is overwritten in place.
    return jax.tree.map(
        lambda old, x: old.at[cells].set(x), table, jax.lax.optimization_barrier(new)
    )


def has_few_cells(cells: int, batch: Batch) -> bool:
    """Whether `count_where` is the better way."""
    is_large = batch.valid.size > _MANY_OBSERVATIONS
    return cells <= _FEW_CELLS and is_large and not is_one_of_many(batch)


def count_where(batch: Batch, tests: Sequence[Term]) -> Count:
    """How many observations pass each test: one pass, with no index array and no atomic adds."""
    return jax.tree.map(lambda *words: jnp.stack(words), *batch.reduce(counts=tests).counts)


def _is_in(cell: Term, number: int, values: object) -> Array:
    return cell(values) == number


def _one(values: object) -> jax.Array:
    return jnp.ones(jax.tree.leaves(values)[0].shape)
