"""The base of task metrics that are read from a table of weights."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Total, float_dtype
from jaxmetrics.stats.tasks.inputs import TaskMetric, nan_unless

_FEW_CELLS = 4  # a sum for each of this many costs less than a scatter
_CELLS_PER_OBSERVATION = 64  # adding to this many costs less than sorting one observation


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableMetric(TaskMetric):
    """Keeps the total weight in each cell of a table that has a row for each label."""

    flat = False

    @property
    @abc.abstractmethod
    def _table_shape(self) -> tuple[int, int]: ...

    def _cells(self, labels: Array, columns: Array, usable: Array) -> tuple[Array, Array]:
        """What `prepare` returns."""
        return labels * self._table_shape[1] + columns, nan_unless(usable)

    def _table(self, state: Total) -> Total:
        return jax.tree.map(lambda words: words.reshape(self._table_shape), state)

    def init(self) -> Total:
        return Total.zero((math.prod(self._table_shape),))

    def measure(self, batch: Batch) -> Total:
        return self.update(self.init(), batch)

    def update(self, state: Total, batch: Batch) -> Total:
        size, cells = state.high.size, batch.values[0]
        if size <= _FEW_CELLS:
            tests = [lambda x, n=n: (x[0] == n).astype(float_dtype()) for n in range(size)]
            sums = batch.reduce(sums=tests).sums
            return state + jax.tree.map(lambda *words: jnp.stack(words), *sums)
        if size <= _CELLS_PER_OBSERVATION * cells.size:
            return state + _weights(batch, cells, size)
        # Visit only the cells that were hit, each at its first place in sorted order.
        hit, state = jnp.sort(cells.reshape(-1)), jax.tree.map(jnp.asarray, state)
        places = jnp.searchsorted(hit, cells, method="scan_unrolled")
        new = jax.tree.map(lambda words: words[hit], state) + _weights(batch, places, hit.size)
        first = jnp.where(jnp.diff(hit, prepend=-1) != 0, hit, size)
        return jax.tree.map(lambda old, words: old.at[first].set(words, mode="drop"), state, new)

    def merge(self, a: Total, b: Total) -> Total:
        return a + b


def _weights(batch: Batch, codes: Array, size: int) -> Total:
    """The total weight of each code. `reduce` gives it with any sum, which XLA then discards."""
    weights = batch.reduce(sums=[lambda x: x[1]], by=(codes, size)).weight
    assert weights is not None
    return weights
