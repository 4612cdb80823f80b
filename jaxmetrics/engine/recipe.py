"""A `Recipe` is a metric together with the bookkeeping that every key has.

Beside the metric's own state, each key counts its non-finite values. The methods here unpack one
key's row of the stored arrays, call the metric, and pack the row again. `kernels` maps them over
all the rows of a group.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmetrics.core.batch import Batch, flattened, screened, skipped_in
from jaxmetrics.core.exact import Array, Count, Tree, float_dtype, namespace, select
from jaxmetrics.core.metric import Metric, State
from jaxmetrics.core.protocol import InputMetric, Unordered, resolve
from jaxmetrics.engine.feeds import Feed, Form, unmasked
from jaxmetrics.engine.packing import WORDS, Arrays, Packing
from jaxmetrics.results.kinds import ResultType, Table

_SKIPPED_BITS = 10  # of the high word of a row's `nonfinite`, which makes 42 in all


class Row(NamedTuple):
    """The state of one key, or of one element of its `shape`."""

    state: State
    nonfinite: Count  # `Missing.of` takes it apart
    ticks: Count | None  # only if replicated: of two copies, the one fed longer is kept


class Missing(NamedTuple):
    """What a key's results lack: observations that were skipped, and ones that have yet to come.

    An evaluation's mean return is wrong until its longest episodes have ended. So a value can
    announce observations, and the key's results are NaN until those arrive. An announcement adds
    and an arrival subtracts, so they merge across devices like any count.

    Both numbers share the 64 bits of a row's `nonfinite`. A key thus stores the same arrays whether
    or not it is ever fed such a value.
    """

    skipped: Count
    awaited: Array  # int32; negative if a reset came between announcements and their arrivals

    @classmethod
    def of(cls, stored: Count) -> "Missing":
        skipped = Count(stored.low, stored.high & np.uint32(2**_SKIPPED_BITS - 1))
        return cls(skipped, stored.high.astype(np.int32) >> _SKIPPED_BITS)

    def stored(self) -> Count:
        return Count(
            self.skipped.low, self.skipped.high + (self.awaited.astype(np.uint32) << _SKIPPED_BITS)
        )

    def withheld(self, results: Tree) -> Tree:
        """The results, with NaN for their floats if they cover only some of what was announced."""
        is_partial = self.awaited != 0
        xp = namespace(is_partial)

        def withhold(result: Array) -> Array:
            if not jnp.issubdtype(jnp.result_type(result), jnp.floating):
                return result
            own_axes = tuple(range(is_partial.ndim, np.ndim(result)))
            return xp.where(xp.expand_dims(is_partial, own_axes), np.nan, result)

        return jax.tree.map(withhold, results)


class Reading(NamedTuple):
    """A row's results, still in their exact types."""

    results: Any
    nonfinite: Count


class Behaviour(NamedTuple):
    """What tracing shows of a metric's update."""

    weighs: bool  # whether the weights reach the state
    has_effects: bool


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What keys must have in common to share a stacked state. Methods act on one packed row."""

    metric: Metric
    replicated: bool
    dtype: np.dtype = dataclasses.field(default_factory=float_dtype)

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing(jax.eval_shape(self.empty_row), repr(self.metric))

    @property
    def bytes_per_key(self) -> int:
        return self.packing.nbytes * math.prod(self.metric.shape)

    @property
    def protocol(self) -> InputMetric:
        return resolve(self.metric)

    def behaviour(self, form: Form, over_time: bool) -> Behaviour:
        return _behaviour(self, form._replace(shape=(2,) * (1 + over_time) + form.row))

    def unpack(self, arrays: Arrays) -> Row:
        if self.dtype != float_dtype():
            raise TypeError(
                f"The state of {self.metric!r} was made for {self.dtype}, but JAX now uses "
                f"{float_dtype()}. Set jax_enable_x64 before creating Metrics, and leave it."
            )
        if arrays[WORDS].dtype != np.uint32:
            raise TypeError(
                f"The state of {self.metric!r} was averaged or cast to {arrays[WORDS].dtype}, as "
                "by pmean or tree.map(mean), which destroys it. Merge devices with combine(), or "
                "with compute(axis_name) inside pmap or shard_map."
            )
        return self.packing.unpack(arrays)

    def empty(self) -> Arrays:
        return self.packing.pack(self.empty_row())

    def advance(self, arrays: Arrays, awaited: Array | None, feed: Feed, over_time: bool) -> Arrays:
        """The row after a feed that has been prepared and shaped, and its `net_awaited`."""
        state, nonfinite, ticks = self.unpack(arrays)
        batch = _batch(feed)
        state = (self.metric.extend if over_time else self.metric.update)(state, batch)
        if ticks is not None:
            ticks += _ticks(batch, over_time)
        return self.packing.pack(Row(state, nonfinite + _missing(awaited, feed, batch), ticks))

    def measure_apart(self, awaited: Array | None, feed: Feed, over_time: bool) -> Arrays:
        """A row for one feed alone, to follow the state through `then`."""
        assert isinstance(self.metric, Unordered)
        batch = _batch(feed)
        state = self.metric.measure(flattened(batch) if self.metric.flat else batch)
        ticks = _ticks(batch, over_time) if self.replicated else None
        return self.packing.pack(Row(state, _missing(awaited, feed, batch), ticks))

    def reset(self, arrays: Arrays, lifetime: bool) -> Arrays:
        row = self.unpack(arrays)
        if lifetime or not self.metric.lifetime:
            return self.empty()
        # It keeps what has arrived, so it goes on waiting for the rest.
        still_awaited = jnp.maximum(Missing.of(row.nonfinite).awaited, 0)
        nonfinite = Missing(Count.zero(), still_awaited).stored()
        return self.packing.pack(row._replace(nonfinite=nonfinite))

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        a, b = self.unpack(first), self.unpack(second)
        if a.ticks is not None and b.ticks is not None:
            return select(a.ticks < b.ticks, second, first)
        state = self.metric.merge(a.state, b.state)
        return self.packing.pack(Row(state, a.nonfinite + b.nonfinite, None))

    def then(self, earlier: Arrays, later: Arrays) -> Arrays:
        return self.packing.pack(self.rows_in_turn(self.unpack(earlier), self.unpack(later)))

    def rows_in_turn(self, a: Row, b: Row) -> Row:
        ticks = None if a.ticks is None or b.ticks is None else a.ticks + b.ticks
        return Row(self.protocol.then(a.state, b.state), a.nonfinite + b.nonfinite, ticks)

    def split(self, arrays: Arrays, n: int) -> Arrays:
        if self.replicated:
            return jax.tree.map(lambda array: jax.lax.broadcast(array, (n,)), arrays)
        state, nonfinite, _ = self.unpack(arrays)
        nonfinite = select(jnp.arange(n) == 0, nonfinite, Count.zero())
        return jax.vmap(self.packing.pack)(Row(self.metric.split(state, n), nonfinite, None))

    def read(self, arrays: Arrays) -> Reading:
        row = self.unpack(arrays)
        results, skipped = self.metric.compute(row.state), row.nonfinite
        if _may_be_large(skipped):
            missing = Missing.of(row.nonfinite)
            results, skipped = missing.withheld(results), missing.skipped
        return Reading(results, _with_stopped_counts(skipped, results))

    def empty_row(self) -> Row:
        return Row(self.metric.init(), Count.zero(), Count.zero() if self.replicated else None)


def _batch(feed: Feed) -> Batch:
    weights = feed.weights[0] if feed.weights else None
    skipped = functools.reduce(jnp.add, unmasked(feed.skipped)) if feed.skipped else None
    return screened(feed.value, feed.masks, weights, feed.integers, skipped)


def _ticks(batch: Batch, over_time: bool) -> Count:
    return Count.of(np.uint32(len(batch.valid) if over_time else 1))


def _missing(awaited: Array | None, feed: Feed, batch: Batch) -> Count:
    if feed.form.rows:  # a row is skipped whole, and counts once
        batch = _batch(jax.tree.map(lambda array: array[..., 0], feed))
    skipped = skipped_in(batch)
    return skipped if awaited is None else Missing(skipped, awaited).stored()


def _may_be_large(count: Count) -> bool:
    """False if it is on the host and has no high word, which spares most reads some time."""
    return isinstance(count.high, jax.Array) or bool(np.count_nonzero(count.high))


def _with_stopped_counts(skipped: Count, results: object) -> Count:
    """`skipped`, and 1 for each count among the results that has stopped at an end of its range."""
    for part in jax.tree.leaves(results, lambda node: isinstance(node, Count | ResultType | Table)):
        if isinstance(part, Count) and _may_be_large(part):
            own_axes = tuple(range(len(skipped.shape), len(part.shape)))
            skipped += Count.of(part.is_at_an_end().sum(own_axes, np.int32))
    return skipped


@functools.lru_cache(maxsize=1024)
def _behaviour(recipe: Recipe, form: Form) -> Behaviour:
    advance = recipe.metric.extend if len(form.outer) > 1 else recipe.metric.update
    shapes: list[Any] = [jax.ShapeDtypeStruct(form.shape, x) for x in (bool, recipe.dtype)]
    batch = Batch(form.abstract_values(), *shapes)
    jaxpr = jax.make_jaxpr(advance)(recipe.packing.template.state, batch).jaxpr
    _, needed = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Behaviour(needed[-1], bool(jaxpr.effects))
