"""Euclidean norms of several arrays together, which may be sharded, tiny or huge.

In float32 the square of 1e-25 is 0 and that of 1e20 is infinite, and those are just the gradients
that someone needs to see. So the values are scaled by a power of two before they are squared.

An accelerator sums the squares at three scales side by side, in one read of the arrays. A CPU would
make a pass for each scale, but can branch cheaply, so it rescales only when the plain sum failed.
"""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import varying_axes
from jaxmetrics.core.exact import float_dtype
from jaxmetrics.taps.meshes import tracked_axes


def norm(arrays: Sequence[jax.Array], axes: tuple[Hashable, ...], kept: int) -> jax.Array:
    """The norm over all but the first `kept` axes of each array, and over shards along `axes`."""
    by_sharding = collections.defaultdict(list)
    for array in arrays:
        sharded = tuple(axis for axis in axes if axis not in copied_along(axes, array))
        by_sharding[sharded].append(array)
    parts = [
        _three_scales([_on_device(each, kept)], kept, sharded)
        if sharded
        else _on_device(each, kept)
        for sharded, each in by_sharding.items()
    ]
    return parts[0] if len(parts) == 1 else _three_scales(parts, kept)


def total(norms: Sequence[jax.Array]) -> jax.Array:
    """The norm of everything, from the norms of its parts."""
    scalars = [_three_scales([x], 0) if x.ndim else x for x in norms]
    return _three_scales([jnp.array(scalars)], 0)


def sizes(array: jax.Array) -> jax.Array:
    return jnp.abs(array).astype(float_dtype())


def copied_along(axes: tuple[Hashable, ...], array: jax.Array) -> tuple[Hashable, ...]:
    """The axes on which `shard_map` knows an array to be a mere copy, which must count once."""
    copied = tracked_axes(axes) - varying_axes(array) if axes else set()
    return tuple(axis for axis in axes if axis in copied)


@functools.partial(jax.jit, static_argnums=1)  # so that layers of one shape are traced once
def _on_device(arrays: Sequence[jax.Array], kept: int) -> jax.Array:
    return lax.platform_dependent(
        lax.stop_gradient(arrays),
        cpu=functools.partial(_rescaled_if_needed, kept=kept),
        default=functools.partial(_three_scales, kept=kept),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))  # so that jax_debug_infs sees only the result
def _three_scales(arrays: Sequence[jax.Array], kept: int, sharded: tuple = ()) -> jax.Array:
    """The norm from the largest scale at which the sum did not overflow."""
    scales = lax.optimization_barrier(_scales())  # or XLA may move them out of the square
    sums = [_sum_of_squares(arrays, kept, scale) for scale in scales]
    sums = lax.psum(sums, sharded) if sharded else sums
    up, plain, down = (jnp.sqrt(x) / scale for x, scale in zip(sums, scales, strict=True))
    return jnp.where(up < np.inf, up, jnp.where(plain < np.inf, plain, down))


def _rescaled_if_needed(arrays: Sequence[jax.Array], kept: int) -> jax.Array:
    """The loop runs at most once. A `cond` would always run under `vmap`."""
    up, one, down = _scales()

    def best_scale(squares: jax.Array) -> jax.Array:
        return jnp.where(squares < down ** (2 / 3), up, jnp.where(squares == np.inf, down, one))

    def again(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple:
        is_needed, squares, _ = state
        scale = best_scale(squares)  # from the carry, or XLA would move the sum out of the loop
        return ~is_needed, _sum_of_squares(arrays, kept, scale), scale

    squares = _sum_of_squares(arrays, kept)
    scale = best_scale(squares)
    start = (scale != one).any(), squares, scale
    _, squares, scale = lax.while_loop(lambda state: state[0], again, start)
    return jnp.sqrt(squares) / scale


def _sum_of_squares(arrays: Sequence[jax.Array], kept: int, scale: Any = None) -> Any:
    def one(array: jax.Array) -> jax.Array:
        # On a CPU, a needless `abs` makes the sum much slower.
        values = sizes(array) if jnp.iscomplexobj(array) else array.astype(float_dtype())
        if scale is not None:
            values *= jnp.expand_dims(scale, range(scale.ndim, array.ndim))
        return jnp.sum(jnp.square(values), tuple(range(kept, array.ndim)))

    return sum(map(one, arrays))


def _scales() -> list[np.ndarray]:
    exponent = np.finfo(float_dtype()).maxexp * 7 // 10
    return [np.asarray(2.0**power, float_dtype()) for power in (exponent, 0, -exponent)]
