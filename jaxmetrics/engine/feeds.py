"""A `Feed` is a value on its way to a metric, with its masks and weights.

It is the one type between the user's value and the metric's `Batch`, and takes three steps:

1. `values.flatten_inputs` makes a feed of each named value, just as the user wrapped it.
2. `checks.checked_feed` joins those that one key reads, checks them, and notes their `Form`.
3. Inside the compiled update it is `prepared` by the metric, `stacked` with the feeds of similar
   keys, and `shaped_for` the metric.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core.exact import Array, Count, float_dtype, namespace
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric, Prepared, resolve
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.engine.packing import stack

MaskedCounts = tuple[tuple[Any, tuple[Any, ...]], ...]  # arrays of counts, each with its masks


class Form(NamedTuple):
    """What a metric's `prepare` makes of a feed, without the data."""

    shape: tuple[int, ...] = ()
    structure: Any = None
    dtypes: tuple[np.dtype, ...] = ()
    rows: bool = False  # whether the last axis of `shape` lies within one observation

    @classmethod
    def of(cls, observed: "Feed") -> "Form":
        """The form of what `observe` gave, for one tick or stacked over several."""
        leaves, structure = jax.tree.flatten(observed)
        shapes = dict.fromkeys(leaf.shape for leaf in leaves)
        if len(shapes) != 1:
            raise ValueError(
                f"its inputs gave arrays of the shapes {list(shapes)}, but observations have one "
                "shape. Feed values that match."
            )
        dtypes = tuple(jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves)
        return cls(leaves[0].shape, structure, dtypes, observed.form.rows)

    @property
    def row(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self.shape[-1:] if self.rows else ()

    @property
    def outer(self) -> tuple[int, ...]:
        """The shape with one element for each observation, which masks and weights must fit."""
        return self.shape[:-1] if self.rows else self.shape

    def abstract_values(self) -> Any:
        """The shapes and dtypes of `Batch.values`."""
        leaves = [jax.ShapeDtypeStruct(self.shape, dtype) for dtype in self.dtypes]
        return self.structure.unflatten(leaves).value


@struct.dataclass
class Feed:
    """A value with its masks and weights. Once it is checked, those broadcast against it.

    Attributes:
        key: The value's name. A checked feed has none, so that keys can share compiled code.
        value: One array as the user gave it; once checked, a tuple with one for each source; and
            once prepared, the metric's `Batch.values`.
        skipped: Counts of non-finite values that were left out earlier, each with its masks.
        awaited: Likewise, changes in the number of observations that are yet to come.
        integers: For a plain metric, the integers that `prepare` made floats of.
    """

    key: str = struct.field(pytree_node=False)
    value: Any
    masks: tuple[Any, ...] = ()
    weights: tuple[Any, ...] = ()
    skipped: MaskedCounts = ()
    awaited: MaskedCounts = ()
    integers: Array | Count | None = None
    form: Form = struct.field(default=Form(), pytree_node=False)
    is_prepared: bool = struct.field(default=False, pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.shape

    @functools.cached_property
    def size(self) -> int:
        """The number of elements in the largest array."""
        return max(math.prod(self.shape), *(leaf.size for leaf in jax.tree.leaves(self.value)))

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for feeds that can be stacked once they are prepared."""
        shapes = (tuple(x.shape for x in arrays) for arrays in (self.masks, self.weights))
        return self.form, self.is_prepared, *shapes

    def around(self, value: Any, change: Callable[[str, Any], Any]) -> "Feed":
        """Another value in these wrappings, each passed through `change("mask", mask)` or so."""

        def each(noun: str, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(change(noun, array) for array in arrays)

        def counts(pairs: MaskedCounts) -> MaskedCounts:
            return tuple((change("count", x), each("mask", masks)) for x, masks in pairs)

        masks, weights = each("mask", self.masks), each("weight", self.weights)
        return Feed(self.key, value, masks, weights, counts(self.skipped), counts(self.awaited))


def unmasked(counts: MaskedCounts) -> list[Array]:
    """The counts of a checked feed, which are 0 where they were masked."""
    return [functools.reduce(operator.mul, masks, count) for count, masks in counts]


@np.errstate(all="ignore")  # a product that overflows is counted as non-finite
def product(weights: Sequence[Array]) -> Array:
    """The weights multiplied. NaN where any is negative, or two such would make a valid one."""
    checked = (namespace(weight).where(weight < 0, np.nan, weight) for weight in weights)
    return functools.reduce(operator.mul, checked)


def observe(metric: Metric, sources: Sequence[Array]) -> Feed:
    """What the metric's `prepare` makes of one tick."""
    if not isinstance(metric, InputMetric):
        (source,) = sources
        integers = None
        if source.dtype.kind in "biu":
            integers = Count.of(source) if source.dtype.itemsize == 8 else source
        return Feed("", resolve(metric).prepare(source), integers=integers)
    # A wrapper may have put its inner metric's `Prepared` beside values of its own.
    tree = jax.tree.map(_as_array, metric.prepare(*sources))
    nodes, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Prepared))
    parts = [node if isinstance(node, Prepared) else Prepared(node) for node in nodes]
    values = jax.tree.unflatten(structure, [part.values for part in parts])
    masks = tuple(part.mask for part in parts if part.mask is not None)
    return Feed("", values, masks, form=Form(rows=any(part.rows for part in parts)))


def prepared(metric: Metric, over_time: bool, feed: Feed) -> Feed:
    """The checked feed after the metric's `prepare`, unless the host has had to do that."""
    if feed.is_prepared:
        return feed
    observed = each_tick(functools.partial(observe, metric), over_time)(feed.value)
    return with_observed(feed, observed)


def with_observed(feed: Feed, observed: Feed) -> Feed:
    masks, value, integers = feed.masks + observed.masks, observed.value, observed.integers
    return dataclasses.replace(feed, value=value, masks=masks, integers=integers, is_prepared=True)


def net_awaited(metric: Metric, feed: Feed) -> Array:
    """The sum of a checked feed's `awaited`, in the metric's shape. It wraps around below 0."""
    changes = sum(unmasked(feed.awaited), jnp.zeros(feed.shape, np.uint32))
    changes = changes[..., 0] if feed.form.rows else changes
    total = exact_sum
    for _ in metric.shape:
        total = jax.vmap(total, in_axes=-1, out_axes=-1)
    return total(changes).low


def stacked(feeds: Sequence[Feed]) -> Feed:
    """Prepared feeds of one signature, along a new first axis."""

    def totalled(counts: MaskedCounts) -> MaskedCounts:
        return ((sum(unmasked(counts), jnp.zeros(feeds[0].shape, np.uint32)), ()),)

    if any(feed.skipped for feed in feeds):
        feeds = [dataclasses.replace(feed, skipped=totalled(feed.skipped)) for feed in feeds]
    return jax.tree.map(lambda *leaves: stack(leaves), *feeds)


def each_tick(function: Callable[..., Any], over_time: bool) -> Callable[..., Any]:
    return jax.vmap(function) if over_time else function


def shaped_for(metric: InputMetric, over_time: bool, feed: Feed) -> Feed:
    """Gives a prepared feed at most one weight, and every array the shape that the metric takes."""
    shape, kept, row = feed.form.outer, metric.shape, feed.form.row
    ticks = shape[:1] if over_time else ()
    count = math.prod(shape[len(ticks) : len(shape) - len(kept)])

    def shaped(array: Array) -> Array:
        if not count:  # an empty batch is a tick with one masked observation
            return jnp.zeros((*ticks, 1, *row, *kept), array.dtype)
        array = jnp.broadcast_to(array, feed.shape)
        if row:  # the kernels map over the last axes, which must be those of the metric's shape
            return jnp.moveaxis(array, -1, -1 - len(kept))
        return array.reshape(*ticks, count, *kept) if metric.flat else array

    masks = feed.masks if count else (jnp.bool_(False),)
    weights = (product(feed.weights),) if feed.weights else ()
    return jax.tree.map(shaped, dataclasses.replace(feed, masks=masks, weights=weights))


def _as_array(leaf: Any) -> Array:
    if isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    return np.asarray(leaf, float_dtype() if isinstance(leaf, float) else None)
