"""Gives each result of a group its key.

A group computes the results of all its keys at once, stacked along one axis. This module takes
that axis apart, and adds the counts of skipped and dropped values under their reserved keys. What
each type of result becomes is decided in `results/kinds.py`.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.engine.layout import Layout
from jaxmetrics.engine.recipe import Reading
from jaxmetrics.results import kinds
from jaxmetrics.results.kinds import Flat, Series


@struct.dataclass
class Readings:
    """The results of one group, shaped `[*leading, keys, *shape, ...]`."""

    reading: Reading
    layout: Layout = struct.field(pytree_node=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.reading.nonfinite.shape[: -1 - len(self.layout.recipe.metric.shape)]

    def on_device(self) -> dict[str, Array]:
        """Flat results as arrays, with counts rounded to floats."""
        values: dict[str, Array] = {}
        axis = len(self.batch_shape)
        for names, part in self._parts():
            array = kinds.as_array(part, axis, exact=False)
            values.update(zip(names, jnp.unstack(array, axis=axis), strict=False))
        return values

    def on_host(self, into: Flat) -> None:
        """Adds exact results, leaving out the counts of skipped values that are zero."""
        axis = len(self.batch_shape)
        for names, part in self._parts(skip_zeros=True):
            named = zip(names, kinds.on_host(part, axis), strict=False)
            if names[0].startswith("_"):
                into.update((name, count) for name, count in named if np.any(count))
            else:
                into.update(named)

    def _parts(self, skip_zeros: bool = False) -> Iterator[tuple[list[str], Any]]:
        """Each stacked part of the results, with the key of every row."""
        rows = list(self.layout.rows)
        if not rows:
            return
        skipped = [(keys.NONFINITE, rows, self.reading.nonfinite)]
        for name, part in kinds.parts(self.reading.results):
            names = [f"{key}/{name}" for key in rows] if name else rows
            yield names, part
            if isinstance(part, Series) and part.dropped is not None:
                skipped.append((keys.DROPPED, names, part.dropped))
        for prefix, names, count in skipped:
            if not skip_zeros or np.count_nonzero(count.low) or np.count_nonzero(count.high):
                yield [f"{prefix}/{name}" for name in names], count
