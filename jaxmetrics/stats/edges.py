"""Finds each value's place among a histogram's edges, for millions of values at once.

A binary search is a chain of lookups, and XLA stores an index for every value after each two or
three of them. So the leading bits of a value first pick a bucket, and a table says how many edges
lie below that bucket. Most buckets hold at most one edge, which leaves one comparison to make.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Array
from jaxmetrics.core.reductions.operands import as_sortable

_FEW_EDGES = 32  # a TPU, which looks up one element at a time, compares with each of this many
_MOST_BUCKETS = 2**16


def without_subnormals(edges: np.ndarray) -> np.ndarray:
    """Edges that put 0 and every normal float in the same bins. XLA may read a subnormal as 0."""
    tiny = np.finfo(edges.dtype).tiny
    # A bin has its left edge, so those round up. The last has its right edge, which rounds down.
    rounded = np.append(tiny * (edges[:-1] > 0), -tiny * (edges[-1:] < 0))
    return np.where(abs(edges) < tiny, rounded, edges)


def edges_reached(edges: np.ndarray, values: Array) -> Array:
    """`searchsorted(edges, values, side="right")`, for increasing edges of the values' dtype."""
    by_buckets = functools.partial(_by_buckets, edges)
    if edges.size > _FEW_EDGES:
        return by_buckets(values)

    def by_each(values: Array) -> Array:
        return jnp.searchsorted(edges, values, side="right", method="compare_all").astype(np.uint16)

    return lax.platform_dependent(values, tpu=by_each, default=by_buckets)


def _by_buckets(edges: np.ndarray, values: Array) -> Array:
    sortable = as_sortable(edges + 0)  # the sum makes -0 into 0
    shift = _shift(sortable)
    of_edges = sortable >> shift
    buckets = as_sortable(jnp.where(values == 0, 0, values)) >> shift
    buckets = jnp.clip(buckets, of_edges[0], of_edges[-1]) - of_edges[0]
    levels = _levels(of_edges)
    below = np.searchsorted(of_edges, np.arange(of_edges[0], of_edges[-1] + 1))
    narrow = np.uint16 if edges.size + 2**levels < 2**16 else np.uint32
    padded = np.pad(edges, (0, 2**levels), constant_values=np.inf)
    first, *steps = (2**level for level in reversed(range(levels)))
    # Both go by the bucket, since XLA would store a result that is also the index of a lookup.
    reached = _looked_up(below.astype(narrow), buckets)
    reached += (values >= _looked_up(padded[below + first - 1], buckets)).astype(narrow) * first
    for step in steps:
        reached += (values >= _looked_up(padded[step - 1 :], reached)).astype(narrow) * step
    return reached


def _shift(sortable: np.ndarray) -> int:
    """How many bits to drop, for the shortest search in a bucket and then the smallest table."""
    span = max(int(sortable[-1]) - int(sortable[0]), 1)
    allowed = range((span // _MOST_BUCKETS).bit_length(), span.bit_length())
    return min(reversed(allowed), key=lambda shift: _levels(sortable >> shift))


def _levels(buckets: np.ndarray) -> int:
    """The comparisons that it takes to search the fullest bucket."""
    return int(np.unique(buckets, return_counts=True)[1].max()).bit_length()


def _looked_up(table: np.ndarray, index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds")
