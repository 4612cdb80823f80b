"""Measures a sharded value block by block, so that the devices exchange nothing.

To reduce a whole sharded value takes a collective, for which every layer of a model would wait.
Here each device measures only blocks that it holds, and their results stay sharded until the
loop over the layers has ended.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics.core.axes import automatic_shards, compiled, vmap_over
from jaxmetrics.core.exact import Tree
from jaxmetrics.engine import kernels
from jaxmetrics.engine.feeds import Feed, prepared
from jaxmetrics.engine.packing import WORDS, Arrays
from jaxmetrics.engine.recipe import Recipe


class _Cut(NamedTuple):
    axis: int
    blocks: int
    explicit: str | tuple[str, ...] | None  # the mesh axes along which its type says it is sharded


def measure(recipe: Recipe, feeds: Sequence[Feed]) -> Arrays:
    """A row for each feed, after a leading axis for each of the value's axes that was cut."""
    cuts = _cuts(recipe, feeds[0])
    if cuts or jax.sharding.get_abstract_mesh().explicit_axes:
        return _in_blocks(recipe, cuts, feeds)
    return kernels.measure_apart(recipe, False, feeds)


def most_blocks(kind: jax.core.ShapedArray) -> int:
    """How many rows a value of this type may leave, on all devices together."""
    mesh = kind.sharding.mesh
    is_cut_twice = _is_cpu(mesh) and kind.ndim > 1
    automatic = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return max(mesh.size, 1) * (math.gcd(kind.shape[-1], automatic) if is_cut_twice else 1)


def gathered(rows: Arrays) -> Arrays:
    """The rows on every device. XLA would otherwise exchange them at each level of a merge."""
    mesh = jax.typeof(rows[WORDS]).sharding.mesh
    if not mesh.are_all_axes_auto:
        return rows
    return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, PartitionSpec()))


def on_auto_axes(function: Callable[..., Tree], spec: PartitionSpec) -> Callable[..., Tree]:
    """Under a `vmap` over an Explicit axis, JAX can neither index constants nor stack them."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return (
        jax.sharding.auto_axes(function, axes=explicit, out_sharding=spec) if explicit else function
    )


def _is_cpu(mesh: jax.sharding.AbstractMesh) -> bool:
    return getattr(mesh.abstract_device, "device_kind", None) == "cpu"


def _cuts(recipe: Recipe, feed: Feed) -> tuple[_Cut, ...]:
    shape = feed.form.outer[: len(feed.form.outer) - len(recipe.metric.shape)]
    largest = max(jax.tree.leaves(feed.value), key=lambda array: array.size)
    if not isinstance(largest, jax.Array) or 0 in shape:
        return ()
    sharding, cuts = jax.typeof(largest).sharding, []
    for axis, (size, names) in enumerate(zip(shape, sharding.spec, strict=False)):
        explicit = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        # JAX does not say which axis the compiler will shard, but most often it is the first. Only
        # a CPU can also cut the last in vain: a GPU is slow to pick out such blocks' elements.
        is_guessed = axis == 0 or (axis == len(shape) - 1 and _is_cpu(sharding.mesh))
        count = math.gcd(size, explicit * (automatic_shards(largest) if is_guessed else 1))
        if count > 1 and count % explicit == 0:
            cuts.append(_Cut(axis, count, names))
    return tuple(cuts)


@compiled(0, 1)
def _in_blocks(recipe: Recipe, cuts: tuple[_Cut, ...], feeds: Sequence[Feed]) -> Arrays:
    def cut(array: jax.Array) -> jax.Array:
        array = jnp.broadcast_to(array, feeds[0].shape)
        for done, (axis, count, _) in enumerate(cuts):
            at = done + axis
            array = array.reshape(*array.shape[:at], count, -1, *array.shape[at + 1 :])
            array = jnp.moveaxis(array, at, done)
        return array

    def in_blocks(feed: Feed) -> Feed:
        feed = jax.tree.map(cut, prepared(recipe.metric, False, feed))
        shape = jax.tree.leaves(feed.value)[0].shape[len(cuts) :]
        return dataclasses.replace(feed, form=feed.form._replace(shape=shape))

    def measure_each(feeds: Sequence[Feed]) -> Arrays:
        one_block = functools.partial(kernels.measure_apart, recipe, False)
        return vmap_over(one_block, len(cuts))([in_blocks(feed) for feed in feeds])

    spec = PartitionSpec(*(each.explicit for each in cuts))
    return on_auto_axes(measure_each, spec)(jax.lax.stop_gradient(feeds))
