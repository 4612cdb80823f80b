"""Jobs of several processes, in which each holds only its own devices' part of a state."""

import hashlib

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmetrics.core.exact import Tree
from jaxmetrics.engine.metrics import Metrics


def are_several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    # Asking for the index starts a back end, which host-only code should not have to do. On a TPU
    # slice, the back end knows of the other processes without `jax.distributed`.
    may_be_several = backends_are_initialized() or jax.distributed.is_initialized()
    return not may_be_several or jax.process_index() == 0


def spans_several(traced: Tree) -> bool:
    """Whether values are traced on a mesh that has more devices than this process."""
    arrays = [leaf for leaf in jax.tree.leaves(traced) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return are_several() and any(mesh.size > jax.local_device_count() for mesh in meshes)


def wait_for_all(name: str) -> None:
    if are_several():
        multihost_utils.sync_global_devices(name)


def readable(metrics: Metrics) -> Metrics:
    """The state with every array that spans processes copied to this one. All must call this."""
    return jax.tree.map(_local_copy, metrics) if are_several() else metrics


def gathered(metrics: Metrics, device_axis: int | None) -> Metrics:
    """The whole job's state. Parts that each process holds alone, as after `pmap`, are joined."""
    if not are_several():
        return metrics
    leaves = jax.tree.leaves(metrics)
    shared = [leaf for leaf in leaves if not _is_local(leaf)]
    if shared:
        if all(device.process_index for device in shared[0].sharding.device_set):
            raise ValueError(
                "This state lies on a mesh with no device of process 0, which does the writing. "
                "Put it on a mesh of all processes with jax.device_put."
            )
        return readable(metrics)
    if device_axis is not None:
        return jax.tree.map(lambda part: _local_copy(_joined(part, device_axis)), metrics)
    digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
    digests = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
    if (digests != digests[0]).any():
        raise ValueError(
            "Each process has a state of its own, with no device axis, and they differ. To merge "
            "all processes, pass the state before combine(), or after split(1), and name that axis "
            "'device' when reporting. To report one process's share, write its summarize()."
        )
    return metrics


def _is_local(array: jax.Array | np.ndarray) -> bool:
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def _joined(part: jax.Array, axis: int) -> jax.Array:
    """Every process's part, end to end along an axis, without waiting for any device."""
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    sharding = NamedSharding(Mesh(firsts, "process"), PartitionSpec(*[None] * axis, "process"))
    shape = (*part.shape[:axis], part.shape[axis] * len(firsts), *part.shape[axis + 1 :])
    mine = jax.device_put(part, firsts[jax.process_index()])
    return jax.make_array_from_single_device_arrays(shape, sharding, [mine])


def _local_copy(array: jax.Array) -> jax.Array:
    if _is_local(array):
        return array
    assert isinstance(array.sharding, NamedSharding)
    everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())
    return jax.jit(_identity, out_shardings=everywhere)(array).addressable_data(0)


def _identity(array: jax.Array) -> jax.Array:
    return array
