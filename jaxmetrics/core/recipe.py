"""A metric with the bookkeeping that every key has, applied to one stored row at a time."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Count, float_dtype, select
from jaxmetrics.core.feeds import Feed, screen
from jaxmetrics.core.metric import Metric, State
from jaxmetrics.core.packing import Arrays, Packing


class Row(NamedTuple):
    """The state of one key, or of one element of its `shape`."""

    state: State
    nonfinite: Count
    ticks: Count | None  # only if replicated: of two copies, the one fed longer is kept


class Reading(NamedTuple):
    """A row's results, still in their exact types."""

    results: Any
    nonfinite: Count


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What keys must have in common to share a stacked state. Methods act on one packed row."""

    metric: Metric
    replicated: bool
    dtype: np.dtype = dataclasses.field(default_factory=float_dtype)

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing(jax.eval_shape(self._empty_row), repr(self.metric))

    @property
    def bytes_per_key(self) -> int:
        return self.packing.nbytes * math.prod(self.metric.shape)

    @functools.cached_property
    def weighs(self) -> bool:
        """Whether the metric's update reads the weights at all."""
        if not self.metric._takes_floats:
            return False
        floats = jax.ShapeDtypeStruct((2,), self.dtype)
        batch = Batch(floats, jax.ShapeDtypeStruct((2,), bool), floats)
        jaxpr = jax.make_jaxpr(self.metric.update)(self.packing.template.state, batch).jaxpr
        read = [variable for equation in jaxpr.eqns for variable in equation.invars]
        return any(variable is jaxpr.invars[-1] for variable in read)

    def unpack(self, arrays: Arrays) -> Row:
        if self.dtype != float_dtype():
            raise TypeError(
                f"The state of {self.metric!r} was made for {self.dtype}, but JAX now uses "
                f"{float_dtype()}. Set jax_enable_x64 before creating Metrics, and leave it."
            )
        return self.packing.unpack(arrays)

    def empty(self) -> Arrays:
        return self.packing.pack(self._empty_row())

    def advance(self, arrays: Arrays, feed: Feed, timed: bool) -> Arrays:
        state, nonfinite, ticks = self.unpack(arrays)
        batch, skipped = screen(feed, self.metric._usable)
        state = (self.metric.extend if timed else self.metric.update)(state, batch)
        if ticks is not None:
            ticks += Count.of(np.uint32(len(batch.valid) if timed else 1))
        return self.packing.pack(Row(state, nonfinite + skipped, ticks))

    def reset(self, arrays: Arrays, lifetime: bool) -> Arrays:
        if lifetime or not self.metric.lifetime:
            return self.empty()
        return self.packing.pack(self.unpack(arrays)._replace(nonfinite=Count.zero()))

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        a, b = self.unpack(first), self.unpack(second)
        if a.ticks is not None and b.ticks is not None:
            return select(a.ticks < b.ticks, second, first)
        state = self.metric.merge(a.state, b.state)
        return self.packing.pack(Row(state, a.nonfinite + b.nonfinite, None))

    def split(self, arrays: Arrays, n: int) -> Arrays:
        if self.replicated:
            return jax.tree.map(lambda array: jax.lax.broadcast(array, (n,)), arrays)
        state, nonfinite, _ = self.unpack(arrays)
        nonfinite = select(jnp.arange(n) == 0, nonfinite, Count.zero())
        return jax.vmap(self.packing.pack)(Row(self.metric.split(state, n), nonfinite, None))

    def read(self, arrays: Arrays) -> Reading:
        row = self.unpack(arrays)
        return Reading(self.metric.compute(row.state), row.nonfinite)

    def _empty_row(self) -> Row:
        return Row(self.metric.init(), Count.zero(), Count.zero() if self.replicated else None)
