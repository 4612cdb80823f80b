"""Moves the rows of a group's arrays.

A step that logs hundreds of new keys does this for as many sizes. These are bare `lax`
operations because tracing a jitted function, or NumPy-style indexing, for each size takes seconds.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxmetrics.core.axes import on_own_mesh, vmap_over
from jaxmetrics.core.exact import Array
from jaxmetrics.engine import kernels
from jaxmetrics.engine.packing import WORDS, Arrays
from jaxmetrics.engine.recipe import Recipe

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_LARGE_ROW = 4096  # elements


def take(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return jax.tree.map(lambda array: _pick([array], rows), arrays)


def joined(parts: Sequence[Arrays], axis: int = 0) -> Arrays:
    return jax.tree.map(lambda *x: lax.concatenate(x, axis), *parts)


def apart(parts: Sequence[Arrays]) -> Sequence[Arrays]:
    """Keeps XLA from fusing what made all the parts into one slowly compiled kernel."""
    return lax.optimization_barrier(parts) if len(parts) > 1 else parts


def replaced(arrays: Arrays, new: Sequence[tuple[np.ndarray, Arrays]]) -> Arrays:
    """The arrays with some sets of rows replaced.

    They are built anew and never written in parts: XLA's CPU compiler can overwrite a row in
    place while it still reads that row, which loses the carry between a count's two words.
    """
    source = np.arange(len(arrays[WORDS]), dtype=np.int32)
    targets = np.concatenate([rows for rows, _ in new])
    source[targets] = len(source) + np.arange(len(targets))
    parts = [part for _, part in new]
    return jax.tree.map(lambda *pieces: _pick(pieces, source), arrays, *parts)


def _pick(pieces: Sequence[Array], rows: np.ndarray) -> Array:
    """Some rows of the pieces, which are numbered end to end."""
    start = sum(map(len, pieces[:-1]))
    if np.array_equal(rows, start + np.arange(len(pieces[-1]))):
        return pieces[-1]
    if isinstance(pieces[0], jax.core.Tracer) and pieces[0].size >= _LARGE_ROW * len(pieces[0]):
        # XLA sees through slices, so a run of updates copies each large row only once.
        places = [(piece, row) for piece in pieces for row in range(len(piece))]
        chosen = (places[row] for row in rows)
        return lax.concatenate([lax.slice_in_dim(x, row, row + 1) for x, row in chosen], 0)
    return _gathered(pieces, rows)


def _gathered(pieces: Sequence[Array], rows: np.ndarray) -> Array:
    array = lax.concatenate(pieces, 0)
    axes = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return lax.gather(array, rows[:, None], axes, (1, *array.shape[1:]), mode=_IN_BOUNDS)


def rearrange(recipe: Recipe, leading: int, arrays: Arrays, rows: np.ndarray) -> Arrays:
    """The given rows, where the index past the last one gives an empty row."""
    is_traced = isinstance(arrays[WORDS], jax.core.Tracer)  # only a trace can enter their mesh
    return (_rearrange if is_traced else _rearrange_compiled)(recipe, leading, arrays, rows)


@on_own_mesh
def _rearrange(recipe: Recipe, leading: int, arrays: Arrays, rows: np.ndarray) -> Arrays:
    blank = kernels.empty(recipe, 1)

    def move(part: Arrays) -> Arrays:
        return jax.tree.map(lambda *both: _gathered(both, rows), part, blank)

    return vmap_over(move, leading)(arrays)


_rearrange_compiled = jax.jit(_rearrange, static_argnums=(0, 1))
