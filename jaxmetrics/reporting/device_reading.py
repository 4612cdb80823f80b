"""Reads a state and resets it in one dispatch.

Collectives, outputs and transfers each cost far more than the arithmetic of a small state. So its
arrays cross between devices, and to the host, joined into one for each dtype.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics.core.exact import Array, Tree
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.host import processes
from jaxmetrics.host.results import fetch, read_copy

_SMALL_BYTES = 2**20  # of a state that every device can afford a whole copy of

_reset = jax.jit(Metrics.reset)


@struct.dataclass
class _Joined:
    """A pytree's arrays, end to end along their last axis once all but `rank` are flattened."""

    by_dtype: dict[str, Any]  # on the device, and then on the host
    structure: Any = struct.field(pytree_node=False)
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Tree, rank: int) -> "_Joined":
        arrays, structure = jax.tree.flatten(tree)
        parts: dict[str, list[Array]] = {}
        for array in arrays:
            flat = array.reshape(*array.shape[:rank], math.prod(array.shape[rank:]))
            parts.setdefault(array.dtype.name, []).append(flat)
        by_dtype = {name: jnp.concatenate(each, axis=-1) for name, each in parts.items()}
        return cls(by_dtype, structure, tuple((x.dtype.name, x.shape) for x in arrays))

    def taken_apart(self) -> Any:
        starts, arrays = dict.fromkeys(self.by_dtype, 0), []
        for name, shape in self.leaves:
            whole, start = self.by_dtype[name], starts[name]
            starts[name] += math.prod(shape[whole.ndim - 1 :])
            arrays.append(whole[..., start : starts[name]].reshape(shape))
        return jax.tree.unflatten(self.structure, arrays)


def read_and_reset(metrics: Metrics, devices: tuple[int, ...]) -> tuple[Any, Metrics]:
    """Readings for `fetched`, with the axes `devices` combined, and the reset state."""
    shardings = {getattr(array, "sharding", None) for array in jax.tree.leaves(metrics)}
    if all(map(_is_simple, shardings)) and not processes.are_several():
        mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)
        with jax.debug_nans(False):  # here NaN only means no data
            return _read_and_reset(metrics, devices, mesh)
    whole = processes.gathered(metrics, devices[0] if devices else None)
    return read_copy(whole, devices), _reset(metrics)


def fetched(readings: Any) -> Any:
    """Waits for readings, and returns them in NumPy arrays."""
    if not isinstance(readings, _Joined):
        return fetch(readings)
    copies = {name: np.asarray(x.addressable_data(0)) for name, x in readings.by_dtype.items()}
    return _Joined(copies, readings.structure, readings.leaves).taken_apart()


def _is_simple(sharding: Any) -> bool:
    """Whether an array is on one device, or cut along its first axis alone as `pmap` cuts it."""
    if isinstance(sharding, NamedSharding):
        mesh, current = sharding.mesh, jax.sharding.get_abstract_mesh()
        is_usable = not mesh.explicit_axes and (current.empty or current == mesh.abstract_mesh)
        return is_usable and not any(sharding.spec[1:])
    return sharding is None or sharding.num_devices == 1


@functools.partial(jax.jit, static_argnums=(1, 2))
def _read_and_reset(metrics: Metrics, devices: tuple[int, ...], mesh: Any) -> tuple[Any, Metrics]:
    def on_every_device(tree: Tree) -> Tree:
        if mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))

    if sum(array.nbytes for array in jax.tree.leaves(metrics)) > _SMALL_BYTES:
        return read_copy(metrics, devices), metrics.reset()
    whole = metrics
    if mesh is not None and metrics.batch_shape:
        whole = on_every_device(_Joined.of(metrics, 1)).taken_apart()
    return on_every_device(_Joined.of(read_copy(whole, devices), 0)), metrics.reset()
