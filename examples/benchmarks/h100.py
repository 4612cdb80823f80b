"""H100s that XLA's GPU compiler can compile for on a machine that has none."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

H100_FACTS = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


def h100s(count: int) -> Sequence[jax.Device]:
    facts = " ".join(f"{name}: {value}" for name, value in H100_FACTS.items())
    target = f'platform_name: "CUDA" dnn_version_info {{major: 9}} gpu_device_info {{{facts}}}'
    layout = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=layout).devices


def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled(device: jax.Device, step: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
    """A step that donates its first argument."""
    arguments = placed(arguments, SingleDeviceSharding(device))
    return jax.jit(step, donate_argnums=0).lower(*arguments).compile()
