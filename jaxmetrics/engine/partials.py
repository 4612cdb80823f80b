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
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core.axes import compiled, unsharded, vmap_over
from jaxmetrics.core.exact import Count
from jaxmetrics.core.protocol import is_measured
from jaxmetrics.core.reductions.reduction import exact_sum
from jaxmetrics.engine import blocks, first_nonfinite, kernels, rows
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.metrics import Metrics, groups_of, with_groups
from jaxmetrics.engine.packing import WORDS, Arrays
from jaxmetrics.engine.recipe import Recipe, Row

_LARGEST_ROW = 2**16  # bytes; a larger state is updated where it lies


class Tick(NamedTuple):
    """What one row of a partial result is of."""

    key: str
    name: str  # by which `locate` tells the user of it
    order: int  # the number of taps that run before it, in the first iteration of each loop


class Loop(NamedTuple):
    """A loop that stacked a partial result."""

    taps: int  # in one iteration
    first: int  # the index of the iteration that runs first


@struct.dataclass
class Partial:
    """Some ticks of keys that share a recipe, for each iteration of some loops.

    Attributes:
        rows: Packed states, shaped `[*axes, ticks, *shape, ...]`. For ticks that are in the state
            already there is no recipe, and only flags for whether each saw a non-finite value.
        axes: Outermost first. None stands for devices, or for the blocks of one value.
        apart: For each loop, innermost first, whether the key keeps its iterations apart. If any
            does, the key's metric is a `By` of the recipe's, with a group for each iteration.
    """

    rows: Arrays
    recipe: Recipe | None = struct.field(pytree_node=False)
    ticks: tuple[Tick, ...] = struct.field(pytree_node=False)
    axes: tuple[Loop | None, ...] = struct.field(pytree_node=False, default=())
    apart: tuple[bool, ...] = struct.field(pytree_node=False, default=())

    def after(self, taps: int) -> Self:
        """The same, for a program in which more taps ran before these."""
        ticks = tuple(tick._replace(order=tick.order + taps) for tick in self.ticks)
        return dataclasses.replace(self, ticks=ticks)

    def along(self, axis: Loop | None) -> Self:
        """Says what the new first axis of the rows is."""
        return dataclasses.replace(self, axes=(axis, *self.axes))

    def saw_nonfinite(self) -> jax.Array:
        """Flags with an axis for each loop, and then one for the ticks."""
        flags = self.rows[WORDS] if self.recipe is None else _nonfinite(self.recipe, self.rows)
        side_by_side = [at for at, axis in enumerate(self.axes) if axis is None]
        return flags.any([*side_by_side, *range(len(self.axes) + 1, flags.ndim)])


@functools.lru_cache(maxsize=1024)
def waiting_bytes(recipe: Recipe) -> int:
    """The size of a partial result, or 0 if the ticks cannot be merged later and in any order."""
    is_small = recipe.bytes_per_key <= _LARGEST_ROW
    can_wait = is_measured(recipe.metric) and is_small and not recipe.replicated
    return recipe.bytes_per_key if can_wait else 0


def measured(recipe: Recipe, feeds: dict[Tick, Feed], apart: tuple[bool, ...]) -> Partial:
    """The ticks of feeds that have one signature."""
    found = blocks.measure(recipe, list(feeds.values()))
    axes = (None,) * (found[WORDS].ndim - len(recipe.metric.shape) - 2)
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
        found = rows.joined([unsharded(each.rows) for each in members], len(members[0].axes))
        ticks = tuple(tick for each in members for tick in each.ticks)
        return dataclasses.replace(members[0], rows=blocks.gathered(found), ticks=ticks)

    return list(map(one, alike.values()))


def merged(metrics: Metrics, partials: Sequence[Partial]) -> Metrics:
    """The state after the ticks of `joined` partial results."""
    groups = []
    for group in groups_of(metrics):
        own = [piece for each in partials if each.recipe for piece in _rows_for(group, each)]
        if own:
            groups.append(_followed(group, own))
    return with_groups(metrics, groups)


def first_place(
    partials: Sequence[Partial], call: Count, clock: jax.Array, loop: Sequence[jax.Array]
) -> jax.Array:
    """Where the first of these ticks saw a non-finite value, to feed to `first_nonfinite.PLACE`."""
    candidates, delays = [], []
    for each in partials:
        loops, saw = [axis for axis in each.axes if axis is not None], each.saw_nonfinite()
        delay = jnp.zeros(saw.shape, np.int32)
        for axis, (taps, first) in enumerate(loops):
            delay += taps * abs(jax.lax.broadcasted_iota(np.int32, saw.shape, axis) - first)
        delays.append(jnp.where(saw, delay, first_nonfinite.NEVER_SEEN).min(range(len(loops))))
        candidates += [(tick.name, tick.order, loops) for tick in each.ticks]
    return first_nonfinite.earliest(candidates, jnp.concatenate(delays), call, clock, loop)


def _rows_for(group: Group, partial: Partial) -> list[tuple[list[str], Arrays]]:
    """The keys of a group among the ticks, if there are any, and a row for each of those ticks."""
    if partial.ticks[0].key not in group.layout.rows:
        return []
    loops = [at for at, axis in enumerate(partial.axes) if axis is not None]
    apart = sorted(at for at, flag in zip(loops[::-1], partial.apart, strict=False) if flag)
    pooled = _pooled(partial.recipe, group.recipe, len(partial.axes), tuple(apart), partial.rows)
    return [([tick.key for tick in partial.ticks], pooled)]


def _followed(group: Group, pieces: Sequence[tuple[list[str], Arrays]]) -> Group:
    """The group after these rows, of which a key may have several."""
    places = collections.defaultdict(list)
    for at, key in enumerate(key for keys, _ in pieces for key in keys):
        places[key].append(at)
    by_count = collections.defaultdict(list)
    for key in sorted(places):
        by_count[len(places[key])].append(key)
    found = rows.joined([each for _, each in pieces])
    parts = []
    for count, keys in by_count.items():
        part = rows.take(found, np.array([places[key] for key in keys], np.int32).T.ravel())
        part = jax.tree.map(lambda x, count=count: x.reshape(count, -1, *x.shape[1:]), part)
        parts.append(kernels.total(group.recipe, part))
    return group.followed([key for keys in by_count.values() for key in keys], rows.joined(parts))


@compiled(0, 1, 2, 3)
def _pooled(
    recipe: Recipe, own: Recipe, rank: int, apart: tuple[int, ...], found: Arrays
) -> Arrays:
    """A row of the keys' `own` recipe for each tick, from `rank` axes of rows for each."""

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

    new = count(found) if before is None else count(found) - count(before)
    return (new.low | new.high) != 0
