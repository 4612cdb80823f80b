"""Leading axes, and what JAX's device and sharding types demand of them."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics.core.exact import Array, Tree


def vmap_over(function: Callable[..., Any], rank: int, in_axes: Any = 0) -> Callable[..., Any]:
    """Maps a function over `rank` axes."""
    for _ in range(rank):
        function = jax.vmap(function, in_axes)
    return function


def on_own_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a function on the mesh of its arguments, if the caller has set none.

    Outside their mesh, JAX cannot mix arrays that have Explicit axes with new constants.
    """

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
        meshes = (jax.typeof(array).sharding.mesh for array in arrays)
        explicit = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if explicit is None or not jax.sharding.get_abstract_mesh().empty:
            return function(*arguments)
        with jax.sharding.use_abstract_mesh(explicit):
            return function(*arguments)

    return wrapped


def compiled(*static_argnums: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit`, on the mesh of the arguments."""
    return lambda function: jax.jit(on_own_mesh(function), static_argnums=static_argnums)


def varying_like(tree: Tree, sources: Any) -> Tree:
    """The same values, typed as varying over every device and `vmap` axis that `sources` do.

    Under `shard_map` a `scan` carry must already have the type that its data will give it. The
    compiler removes the dependence that this adds.
    """
    probe = jnp.bool_(False)
    for source in jax.tree.leaves(sources):
        probe |= jnp.any(source != source)
    return jax.tree.map(lambda leaf: jnp.where(probe, leaf, leaf), tree)


def varying_axes(tree: Any) -> set[Hashable]:
    """The `shard_map` axes over which JAX knows any of the arrays to vary."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return {name for array in arrays for name in jax.typeof(array).manual_axis_type.varying}


def in_place_of(new: Tree, old: Tree) -> Tree:
    """The values of `new`, with the sharding and device type of `old`."""
    return jax.tree.map(lambda value, template: jnp.where(False, template, value), new, old)


def sharded_like(new: Tree, old: Tree) -> Tree:
    """The values of `new`, on the Explicit mesh axes of `old` if that has any."""

    def reshard(array: Array, template: Array) -> Array:
        sharding = jax.typeof(template).sharding
        return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array

    return jax.tree.map(reshard, new, old)


def unsharded(tree: Tree) -> Tree:
    """Replicates arrays that have Explicit mesh axes, on which JAX will not index or sort."""

    def replicate(array: Array) -> Array:
        sharding = jax.typeof(array).sharding
        if not any(sharding.spec):
            return array
        return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(replicate, tree)


def most_shards(tree: Any) -> int:
    """A multiple of the number of shards along any axis, which a trace cannot see."""
    sizes = (jax.typeof(leaf).sharding.mesh.size or 1 for leaf in jax.tree.leaves(tree))
    return math.lcm(jax.device_count(), *sizes)


def automatic_shards(array: jax.Array) -> int:
    """Over how many devices the compiler may shard an array, as far as its type tells."""
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def wherever_sharded(function: Callable[..., Tree], state: Tree, values: Any) -> Tree:
    """`function(state, values)`, which keeps the state's sharding and need not mind the values'."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(values)]
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, state)
    if explicit := next((each.mesh.explicit_axes for each in shardings if any(each.spec)), None):
        function = jax.sharding.auto_axes(function, axes=explicit, out_sharding=specs)
    new = function(state, values)
    mesh = next((each.mesh for each in shardings if each.mesh.are_all_axes_auto), None)
    if mesh is None:
        return new
    # Otherwise the values' sharding could spread to the state, and the step would compile again.
    return jax.lax.with_sharding_constraint(new, NamedSharding(mesh, PartitionSpec()))


def gather(tree: Tree, axis_name: Hashable) -> Tree:
    """Stacks every device's arrays on a new leading axis, the same on all of them."""
    # Unlike `all_gather`, a one-hot sum is typed as invariant under every kind of named axis.
    mine = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)

    def slot(array: Array) -> Array:
        return jnp.where(
            mine.reshape(-1, *[1] * array.ndim), array[None], jnp.zeros((), array.dtype)
        )

    summed = jax.lax.psum(jax.tree.map(slot, tree), axis_name)
    return jax.tree.map(lambda total, array: total.astype(array.dtype), summed, tree)
