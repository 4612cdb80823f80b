"""Compiled operations on a group's arrays, which are shaped `[*leading, keys, *shape, ...]`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxmetrics.core.axes import (
    compiled,
    in_place_of,
    sharded_like,
    unsharded,
    varying_like,
    vmap_over,
    wherever_sharded,
)
from jaxmetrics.core.exact import Array
from jaxmetrics.core.metric import is_ours
from jaxmetrics.core.reductions import side_by_side
from jaxmetrics.engine.feeds import Feed, net_awaited, prepared, shaped_for, stacked
from jaxmetrics.engine.packing import WORDS, Arrays, stack
from jaxmetrics.engine.recipe import Reading, Recipe

_MOST_REDUCED = 2048  # rows


def _row_rank(arrays: Arrays) -> int:
    return arrays[WORDS].ndim - 1


@compiled(0, 1)
def empty(recipe: Recipe, keys: int) -> Arrays:
    rows = (keys, *recipe.metric.shape)
    return jax.tree.map(lambda array: jax.lax.broadcast(array, rows), recipe.empty())


@compiled(0, 1, 2)
def empty_beside(recipe: Recipe, keys: int, leading: int, neighbour: Array) -> Arrays:
    """Empty rows with the leading axes, sharding and device type of another group's array."""

    def beside(part: Array) -> Arrays:
        rows, word = empty(recipe, keys), part.reshape(-1)[0]
        return in_place_of(rows, jax.tree.map(lambda array: word.astype(array.dtype), rows))

    return vmap_over(beside, leading)(neighbour)


@compiled(0, 1)
def advance(recipe: Recipe, over_time: bool, arrays: Arrays, feeds: Sequence[Feed]) -> Arrays:
    """Feeds each key of a state with no leading axes."""
    advance_row = functools.partial(recipe.advance, over_time=over_time)
    advance_all = functools.partial(_each_row, advance_row, recipe, over_time)
    return in_place_of(wherever_sharded(advance_all, arrays, feeds), arrays)


@compiled(0, 1)
def measure_apart(recipe: Recipe, over_time: bool, feeds: Sequence[Feed]) -> Arrays:
    """A row for each feed alone."""

    def measure_row(_: Arrays, awaited: Array | None, feed: Feed) -> Arrays:
        return recipe.measure_apart(awaited, feed, over_time)

    measure_all = functools.partial(_each_row, measure_row, recipe, over_time)
    return wherever_sharded(measure_all, empty(recipe, len(feeds)), feeds)


def _each_row(
    function: Callable[[Arrays, Array | None, Feed], Arrays],
    recipe: Recipe,
    over_time: bool,
    arrays: Arrays,
    feeds: Sequence[Feed],
) -> Arrays:
    """Maps a function over keys, and over each element of the metric's shape."""
    metric, awaited = recipe.metric, None
    if any(feed.awaited for feed in feeds):  # before stacking, so that keys share one sum
        awaited = stack([net_awaited(metric, feed) for feed in feeds])
        feeds = [dataclasses.replace(feed, awaited=()) for feed in feeds]
    ready = [prepared(metric, over_time, feed) for feed in jax.lax.stop_gradient(feeds)]
    shaped = functools.partial(shaped_for, recipe.protocol, over_time)
    for axis in range(1, len(metric.shape) + 1):
        function = jax.vmap(function, in_axes=(0, 0, -axis))
    with side_by_side(math.prod(metric.shape)):
        if len(ready) > 1:
            return jax.vmap(function)(arrays, awaited, jax.vmap(shaped)(stacked(ready)))
        row, awaited = jax.tree.map(lambda array: array[0], (arrays, awaited))
        row = function(row, awaited, shaped(ready[0]))  # such as `Recipe.advance`, for the one key
        return jax.tree.map(lambda array: array[None], row)


@compiled(0, 1)
def reset(recipe: Recipe, lifetime: bool, arrays: Arrays) -> Arrays:
    def reset_row(row: Arrays) -> Arrays:
        return in_place_of(recipe.reset(row, lifetime), row)

    return vmap_over(reset_row, _row_rank(arrays))(arrays)


@compiled(0)
def merge(recipe: Recipe, first: Arrays, second: Arrays) -> Arrays:
    first = sharded_like(first, second)
    second = sharded_like(second, first)
    return vmap_over(recipe.merge, _row_rank(first))(first, second)


@compiled(0)
def then(recipe: Recipe, earlier: Arrays, later: Arrays) -> Arrays:
    return in_place_of(vmap_over(recipe.then, _row_rank(earlier))(earlier, later), earlier)


@compiled(0)
def total(recipe: Recipe, arrays: Arrays) -> Arrays:
    """Merges the first axis away, in any order and with no loop."""
    rank, is_scalar = _row_rank(arrays), arrays.keys() == {WORDS} and is_ours(recipe.metric)
    while len(arrays[WORDS]) > 1:
        # One reduction compiles far sooner than a tree of merges, but a CPU does not vectorize it.
        if is_scalar and math.prod(arrays[WORDS].shape[:-1]) <= _MOST_REDUCED:
            found = vmap_over(recipe.unpack, rank)(arrays)
            found = jax.lax.reduce(found, recipe.empty_row(), recipe.rows_in_turn, (0,))
            return vmap_over(recipe.packing.pack, rank - 1)(found)
        half = len(arrays[WORDS]) // 2
        first, second, odd = (
            jax.tree.map(lambda x, part=part: x[part], arrays)
            for part in (slice(half), slice(half, 2 * half), slice(2 * half, None))
        )
        pairs = vmap_over(recipe.then, rank)(first, second)
        arrays = jax.lax.optimization_barrier(
            jax.tree.map(lambda *x: jnp.concatenate(x), pairs, odd)
        )
    return jax.tree.map(lambda array: array[0], arrays)


@compiled(0, 1)
def split(recipe: Recipe, n: int, arrays: Arrays) -> Arrays:
    rank = _row_rank(arrays)
    parts = vmap_over(functools.partial(recipe.split, n=n), rank)(arrays)
    return jax.tree.map(lambda array: jnp.moveaxis(array, rank, 0), parts)


@compiled(0, 1)
def combine(recipe: Recipe, axis: int, arrays: Arrays) -> Arrays:
    """Merges an axis away, from first to last."""
    parts = jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), unsharded(arrays))
    first = varying_like(jax.tree.map(lambda array: array[0], parts), parts)
    if len(parts[WORDS]) == 1:
        return first
    rest = jax.tree.map(lambda array: array[1:], parts)
    return jax.lax.scan(lambda merged, part: (merge(recipe, merged, part), None), first, rest)[0]


@compiled(0)
def read(recipe: Recipe, arrays: Arrays) -> Reading:
    return vmap_over(recipe.read, _row_rank(arrays))(unsharded(arrays))
