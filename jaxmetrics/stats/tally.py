"""Counts observations in bins, in the cheapest way for the numbers of both."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.axes import most_shards, varying_like
from jaxmetrics.core.batch import Batch, Term
from jaxmetrics.core.exact import Array, Count

_FEW_BINS = 40  # testing for each costs less than a scatter; a GPU cannot fuse many more tests
_MANY_OBSERVATIONS = 2**14  # with fewer, the tests would cost more to compile than they save
_CPU_PARTS = 8  # a CPU stores a word for each observation of a scatter; so it takes parts
_BINS_PER_OBSERVATION = 256  # adding to this many costs less than sorting one observation


def is_few(bins: int, batch: Batch) -> bool:
    """Whether `count_where` is the better way."""
    return bins <= _FEW_BINS and batch.valid.size > _MANY_OBSERVATIONS


def count_where(batch: Batch, tests: Sequence[Term]) -> Count:
    """How many observations pass each test: one pass, with no index array and no atomic adds."""
    return jax.tree.map(lambda *words: jnp.stack(words), *batch.reduce(counts=tests).counts)


def tally(counts: Count, bins: Array, valid: Array) -> Count:
    """The counts with one added to the bin of each valid observation, if there is such a bin."""
    size = counts.low.size
    narrow = np.uint16 if size < 2**16 else np.uint32  # a CPU stores the indices
    bins = jnp.where(valid & (bins >= 0) & (bins < size), bins, size).astype(narrow)
    if size <= _BINS_PER_OBSERVATION * bins.size:
        if bins.size <= _MANY_OBSERVATIONS:
            return _in_parts(counts, bins, parts=1)
        least = 2 * (bins.size >> 32) + 1  # so that no bin of a part can pass what a word holds
        on_cpu, elsewhere = (functools.partial(_in_parts, parts=n * least) for n in (_CPU_PARTS, 1))
        return jax.lax.platform_dependent(counts, bins, cpu=on_cpu, default=elsewhere)
    # With many bins, visit only those that were hit. Each word is only ever added to, never read
    # and written back, so the first visit to a bin carries for all of them.
    hit = jnp.sort(bins.reshape(-1)).astype(np.int32)
    low = _added(counts.low, hit)
    carries = (jnp.diff(hit, prepend=-1) != 0) & (low[hit] < counts.low[hit])
    return Count(low, _added(counts.high, jnp.where(carries, hit, size)))


def _added(words: Array, bins: Array) -> Array:
    axes = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
    ones = jnp.ones_like(bins, words.dtype)
    return jax.lax.scatter_add(words, bins[..., None], ones, axes, mode="drop")


def _in_parts(counts: Count, bins: Array, parts: int) -> Count:
    def add(counts: Count, part: Array) -> Count:
        return counts + Count.of(_added(jnp.zeros_like(counts.low), part))

    if parts == 1:
        return add(counts, bins)
    # The longest axis is cut within each device's shard, and padded with a bin that is dropped.
    axis = int(np.argmax(bins.shape))
    before, after = bins.shape[:axis], bins.shape[axis + 1 :]
    shards = math.gcd(bins.shape[axis], most_shards(bins))
    bins = bins.reshape(*before, shards, -1, *after)
    widths = [(0, -size % parts * (at == axis + 1)) for at, size in enumerate(bins.shape)]
    bins = jnp.pad(bins, widths, constant_values=counts.low.size)
    bins = bins.reshape(*before, shards, parts, -1, *after)

    def add_part(at: Array, counts: Count) -> Count:
        return add(counts, jax.lax.dynamic_index_in_dim(bins, at, axis + 1, keepdims=False))

    return jax.lax.fori_loop(0, parts, add_part, varying_like(counts, bins))
