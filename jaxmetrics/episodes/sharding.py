"""Gives a tracker and its inputs one sharding."""

from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

State = TypeVar("State")
Inputs = TypeVar("Inputs")


def sharded_alike(progress: State, given: Inputs, rank: int, ticks: int) -> tuple[State, Inputs]:
    """Puts every array on the Explicit mesh axes that one has for its environments.

    The environments take `rank` axes, which in the inputs follow `ticks` time axes.
    JAX will not mix sharded and replicated arrays in a `where`, nor change a `scan` carry's type.
    """
    for skipped, tree in ((0, progress), (ticks, given)):
        for leaf in jax.tree.leaves(tree):
            sharding = jax.typeof(leaf).sharding
            if any(envs := sharding.spec[skipped : skipped + rank]):
                state, steps = (
                    NamedSharding(sharding.mesh, PartitionSpec(*[None] * axes, *envs))
                    for axes in (0, ticks)
                )
                return jax.sharding.reshard(progress, state), jax.sharding.reshard(given, steps)
    return progress, given
