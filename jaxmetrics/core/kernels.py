"""Compiled operations on a group's arrays, which are shaped `[*leading, keys, *shape, ...]`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmetrics.core.axes import (
    compiled,
    in_place_of,
    sharded_like,
    unsharded,
    varying_like,
    vmap_over,
)
from jaxmetrics.core.exact import Array
from jaxmetrics.core.feeds import Feed, spread, stack
from jaxmetrics.core.packing import WORDS, Arrays
from jaxmetrics.core.recipe import Reading, Recipe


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
def advance(recipe: Recipe, timed: bool, arrays: Arrays, feeds: Sequence[Feed]) -> Arrays:
    """Feeds each key of a state with no leading axes."""
    kept = recipe.metric.shape

    def advance_key(row: Arrays, feed: Feed) -> Arrays:
        advance_row = functools.partial(recipe.advance, timed=timed)
        each_element = vmap_over(advance_row, len(kept), in_axes=(0, 1 + timed))
        return each_element(row, spread(feed, timed, kept))

    stacked = jax.tree.map(lambda *leaves: stack(leaves), *unsharded(feeds))
    return in_place_of(jax.vmap(advance_key)(arrays, jax.lax.stop_gradient(stacked)), arrays)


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
