"""Moves the rows of a group's arrays.

A step that logs hundreds of new keys does this for as many sizes. These are bare `lax`
operations because tracing a jitted function, or NumPy-style indexing, for each size takes seconds.
"""

import jax
import numpy as np
from jax import lax

from jaxmetrics.core import kernels
from jaxmetrics.core.axes import on_own_mesh, vmap_over
from jaxmetrics.core.exact import Array
from jaxmetrics.core.packing import WORDS, Arrays
from jaxmetrics.core.recipe import Recipe

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def take(arrays: Arrays, rows: np.ndarray) -> Arrays:
    def gather(array: Array) -> Array:
        axes = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        return lax.gather(array, rows[:, None], axes, (1, *array.shape[1:]), mode=_IN_BOUNDS)

    return jax.tree.map(gather, arrays)


def put(arrays: Arrays, rows: np.ndarray, new: Arrays) -> Arrays:
    def scatter(array: Array, values: Array) -> Array:
        axes = lax.ScatterDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        return lax.scatter(array, rows[:, None], values, axes, mode=_IN_BOUNDS)

    return jax.tree.map(scatter, arrays, new)


def rearrange(recipe: Recipe, leading: int, arrays: Arrays, rows: np.ndarray) -> Arrays:
    """The given rows, where the index past the last one gives an empty row."""
    is_traced = isinstance(arrays[WORDS], jax.core.Tracer)  # only a trace can enter their mesh
    return (_rearrange if is_traced else _rearrange_compiled)(recipe, leading, arrays, rows)


@on_own_mesh
def _rearrange(recipe: Recipe, leading: int, arrays: Arrays, rows: np.ndarray) -> Arrays:
    blank = kernels.empty(recipe, 1)

    def move(part: Arrays) -> Arrays:
        return take(jax.tree.map(lambda *both: lax.concatenate(both, 0), part, blank), rows)

    return vmap_over(move, leading)(arrays)


_rearrange_compiled = jax.jit(_rearrange, static_argnums=(0, 1))
