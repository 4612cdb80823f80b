"""Partial results: ticks that are measured now, and merged into the state later.

To update a key takes a pass over its value, and then a dozen small kernels that unpack its row,
merge, and pack it again. In each layer of a model those cost more than the pass. If the order of a
key's ticks does not matter, `measured` only takes the pass. Loops stack what it gives, and `merged`
then does the rest once, for all keys and iterations together.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core.axes import compiled, unsharded, vmap_over
from jaxmetrics.core.exact import Count
from jaxmetrics.core.metric import is_ours
from jaxmetrics.core.protocol import Unordered, is_measured
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.engine import blocks, kernels, rows
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.first_nonfinite import Place
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.metrics import Metrics, groups_of, with_groups
from jaxmetrics.engine.packing import WORDS, Arrays
from jaxmetrics.engine.recipe import Missing, Recipe, Row

_SMALL_ROW, _LARGEST_TICK = 1024, 2**20  # bytes


class Tick(NamedTuple):
    """What one row of a partial result is of."""

    key: str
    place: Place


@struct.dataclass
class Partial:
    """Some ticks of keys that share a recipe, for each iteration of some loops.

    Attributes:
        rows: Packed states, shaped `[*axes, ticks, *shape, ...]`. For ticks that are in the state
            already there is no recipe, and only flags for whether each saw a non-finite value.
        axes: Whether each is a loop's. The others are for devices, or for the blocks of a value.
        apart: For each loop, innermost first, whether the key keeps its iterations apart. If any
            does, the key's metric is a `By` of the recipe's, with a group for each iteration.
    """

    rows: Arrays
    recipe: Recipe | None = struct.field(pytree_node=False)
    ticks: tuple[Tick, ...] = struct.field(pytree_node=False)
    axes: tuple[bool, ...] = struct.field(pytree_node=False, default=())
    apart: tuple[bool, ...] = struct.field(pytree_node=False, default=())

    def moved(self, change: Callable[[Place], Place], *axes: bool) -> Self:
        """The same results at other places in the program, and with these new first axes."""
        ticks = tuple(Tick(key, change(place)) for key, place in self.ticks)
        return dataclasses.replace(self, ticks=ticks, axes=(*axes, *self.axes))

    def saw_nonfinite(self) -> jax.Array:
        """Flags with an axis for each loop, and then one for the ticks."""
        flags = self.rows[WORDS] if self.recipe is None else _nonfinite(self.recipe, self.rows)
        side_by_side = [at for at, is_loop in enumerate(self.axes) if not is_loop]
        return jnp.any(flags, [*side_by_side, *range(len(self.axes) + 1, flags.ndim)])


@functools.lru_cache(maxsize=1024)
def waiting_bytes(recipe: Recipe, elements: int, count: int) -> int:
    """The size of the partial result of a value with so many elements, or 0 if it can leave none.

    A key is updated at once if its ticks have an order, or if its state is large beside the value.
    It leaves a row for each of `count` blocks, and every device gets them all for the merge.
    """
    metric = recipe.metric
    is_unordered = is_measured(metric) or (isinstance(metric, Unordered) and is_ours(metric))
    each = recipe.bytes_per_key
    is_small = each <= _SMALL_ROW or (each <= elements and each * count <= _LARGEST_TICK)
    return each * count if is_unordered and is_small and not recipe.replicated else 0


def measured(recipe: Recipe, feeds: dict[Tick, Feed], apart: tuple[bool, ...]) -> Partial:
    """The ticks of feeds that have one signature."""
    found = blocks.measure(recipe, list(feeds.values()))
    axes = (False,) * (found[WORDS].ndim - len(recipe.metric.shape) - 2)
    return Partial(found, recipe, tuple(feeds), axes, apart)


def updated(metrics: Metrics, feeds: dict[Tick, Feed]) -> tuple[Metrics, list[Partial]]:
    """The state after a tick of different keys that cannot wait, and what `locate` needs of it."""
    groups, partials = [], []
    for old in groups_of(metrics):
        ticks = tuple(tick for tick in feeds if tick.key in old.layout.rows)
        if ticks:
            new = old.updated({tick.key: feeds[tick] for tick in ticks}, over_time=False)
            numbers = np.array([old.layout.rows[tick.key] for tick in ticks], np.int32)
            flags = _nonfinite(old.recipe, new.reshaped(()).arrays, old.reshaped(()).arrays)
            partials.append(Partial(rows.take({WORDS: flags}, numbers), None, ticks))
            groups.append(new)
    return with_groups(metrics, groups), partials


def joined(partials: Sequence[Partial]) -> list[Partial]:
    """Fewer partial results for the same ticks, each whole on every device."""
    alike = collections.defaultdict(list)
    for each in partials:
        shape = each.rows[WORDS].shape
        rank = len(each.axes)
        alike[each.recipe, each.axes, each.apart, shape[:rank], shape[rank + 1 :]].append(each)

    def one(members: list[Partial]) -> Partial:
        found = rows.joined(
            rows.apart([unsharded(each.rows) for each in members]), len(members[0].axes)
        )
        ticks = tuple(tick for each in members for tick in each.ticks)
        return dataclasses.replace(members[0], rows=blocks.gathered(found), ticks=ticks)

    return list(map(one, alike.values()))


def merged(metrics: Metrics, partials: Sequence[Partial]) -> Metrics:
    """The state after the ticks of `joined` partial results."""
    groups = []
    for group in groups_of(metrics):
        own = [x for x in partials if x.recipe and x.ticks[0].key in group.layout.rows]
        if own:
            groups.append(_followed(group, own))
    return with_groups(metrics, groups)


def _followed(group: Group, partials: Sequence[Partial]) -> Group:
    """The group after these ticks, of which a key may have several."""
    pooled = [_pooled(x.recipe, group.recipe, x.axes, x.apart, x.rows) for x in partials]
    positions = collections.defaultdict(list)
    for at, tick in enumerate(tick for each in partials for tick in each.ticks):
        positions[tick.key].append(at)
    by_count = collections.defaultdict(list)
    for key in sorted(positions):
        by_count[len(positions[key])].append(key)
    found, totals = rows.joined(pooled), []
    for count, keys in by_count.items():
        part = rows.take(found, np.array([positions[key] for key in keys], np.int32).T.ravel())
        part = jax.tree.map(lambda x, count=count: x.reshape(count, -1, *x.shape[1:]), part)
        totals.append(kernels.total(group.recipe, part))
    return group.followed([key for keys in by_count.values() for key in keys], rows.joined(totals))


@compiled(0, 1, 2, 3)
def _pooled(
    recipe: Recipe, own: Recipe, axes: tuple[bool, ...], flags: tuple[bool, ...], found: Arrays
) -> Arrays:
    """One row of the keys' `own` recipe for each tick of a partial result."""
    rank, loops = len(axes), [at for at, is_loop in enumerate(axes) if is_loop]
    apart = sorted(at for at, flag in zip(loops[::-1], flags, strict=False) if flag)

    def in_two_axes(array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, apart, range(rank - len(apart), rank))
        groups = math.prod(array.shape[rank - len(apart) : rank])
        return array.reshape(-1, groups, *array.shape[rank:])

    found = kernels.total(recipe, jax.tree.map(in_two_axes, found))
    if not apart:
        return jax.tree.map(lambda array: array[0], found)

    def as_groups(each: Arrays) -> Arrays:
        row = jax.vmap(recipe.unpack)(each)
        return own.packing.pack(Row(row.state, exact_sum(row.nonfinite), None))

    return vmap_over(as_groups, 1 + len(recipe.metric.shape), in_axes=1)(found)


@compiled(0)
def _nonfinite(recipe: Recipe, found: Arrays, before: Arrays | None = None) -> jax.Array:
    """For each row, whether it has counted more non-finite values than before, or else any."""

    def count(arrays: Arrays) -> Count:
        return vmap_over(recipe.unpack, arrays[WORDS].ndim - 1)(arrays).nonfinite

    new = Missing.of(count(found) if before is None else count(found) - count(before)).skipped
    return (new.low | new.high) != 0
