"""The parts of a parameter tree that `watch` gives keys, and their norms.

Each array takes one pass for its sum of squares, as in `Magnitude`, and on a GPU XLA joins that
pass to the optimizer's own. Small arrays would cost a kernel each, so those of one shape are
stacked first. The norms of all subtrees then come from one small table, with one collective.
"""

import collections
import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core import keys
from jaxmetrics.core.axes import most_shards, unsharded, varying_axes
from jaxmetrics.core.reductions import Operands, reduce_elementwise
from jaxmetrics.core.reductions.operands import Squares
from jaxmetrics.engine.group import MOST_STACKED
from jaxmetrics.engine.values import Masked
from jaxmetrics.taps.meshes import tracked_axes

TOTAL = "total"

Axes = tuple[Hashable, ...]
Key = tuple[str, str]  # a name, such as "grad_norm", and a subtree


class Leaf(NamedTuple):
    """What is known of an array. It holds no tracer, since a tap outlives those."""

    path: str
    subtree: str  # the path of its key, or "" if it counts only in the total
    shape: tuple[int, ...]
    layer_axis: int | None
    copies: Axes  # mesh axes along which the devices are known to hold the same array


Arrays = dict[Leaf, jax.Array]


def first_branching(tree: Any) -> int:
    """The first level at which a tree has several parts, or else 1."""
    levels = zip(*(path.split("/") for path in _floats(tree)), strict=False)
    return next((depth for depth, parts in enumerate(levels, 1) if len(set(parts)) > 1), 1)


def leaves_of(tree: Any, depth: int, stacked: Mapping[str, int], axes: Axes) -> Arrays:
    arrays, tracked = _floats(tree), tracked_axes(axes) if axes else set()
    # A stacked subtree has a key of its own, so none of its parents can have one.
    taken = {"", *(parent for name in stacked for parent in keys.parents(name))}
    stacks: dict[str, list[Leaf]] = {name: [] for name in stacked}
    leaves = {}
    for path, array in arrays.items():
        stack = next((name for name in (path, *keys.parents(path)) if name in stacked), None)
        parts = path.split("/")
        starts = ("/".join(parts[:length]) for length in range(depth, len(parts)))
        subtree = next((x for x in starts if x not in taken), path) if depth or stack else ""
        if keys.is_under(subtree, TOTAL):
            raise ValueError(
                f"watch keeps {TOTAL!r} for the whole tree, but the parameters have a part of "
                "that name. Rename it, or pass depth=0."
            )
        copies = tuple(x for x in axes if x in tracked - varying_axes(array))
        leaf = Leaf(path, subtree, array.shape, stacked[stack] if stack else None, copies)
        leaves[leaf] = array
        if stack:
            stacks[stack].append(leaf)
    for name, members in stacks.items():
        _check_stack(name, stacked[name], members, list(arrays))
    return leaves


def norms(trees: Mapping[str, Arrays], axes: Axes, layer_axes: Axes) -> dict[Key, Any]:
    """The norm of each subtree of each tree and of its whole, and the ratios of update to param.

    Args:
        axes: The mesh axes along which arrays may be sharded.
        layer_axes: Those of them along which the devices hold different layers.
    """
    leaves = tuple((name, leaf) for name in trees for leaf in trees[name])
    return _norms(leaves, axes, layer_axes, [trees[name][leaf] for name, leaf in leaves])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # `jax_debug_infs` then sees only the result
def _norms(
    leaves: Sequence[tuple[str, Leaf]], axes: Axes, layer_axes: Axes, arrays: Sequence[jax.Array]
) -> dict[Key, Any]:
    batches = collections.defaultdict(list)
    for at, ((_, leaf), array) in enumerate(zip(leaves, arrays, strict=True)):
        kind = jax.typeof(array) if array.size <= MOST_STACKED else (leaf.path, leaf.shape)
        batches[kind, leaf.layer_axis, leaf.copies].append(at)
    pieces, count = [], 0
    members = collections.defaultdict(list)  # for each subtree, where its arrays are in the pieces
    for batch in batches.values():
        squares = _own_part([arrays[at] for at in batch], leaves[batch[0]][1], layer_axes)
        positions = count + np.arange(squares[0].size).reshape(squares.shape[1:])
        for (name, leaf), position in zip((leaves[at] for at in batch), positions, strict=True):
            members[name, leaf.subtree].append(position)
        pieces.append(squares.reshape(len(squares), -1))
        count += positions.size

    rows: list[list[int]] = []  # for each subtree or layer of one, the positions to add up
    wholes: dict[str, list[int]] = collections.defaultdict(list)  # for each tree, its rows
    places = {}
    for (name, subtree), each in members.items():
        places[name, subtree] = len(rows) + np.arange(each[0].size).reshape(each[0].shape)
        wholes[name] += list(places[name, subtree].flat)
        rows += np.reshape(each, (len(each), -1)).T.tolist()
    places |= {(name, TOTAL): np.array(len(rows) + at) for at, name in enumerate(wholes)}
    parts = _added(jnp.concatenate(pieces, axis=1), rows)
    parts = lax.psum(parts, axes) if axes else parts
    squares = jnp.concatenate([parts, _added(parts, list(wholes.values()))], axis=1)
    return _by_key(Squares(*squares).root(), places)


def _by_key(roots: jax.Array, places: Mapping[Key, np.ndarray]) -> dict[Key, Any]:
    def part(vector: jax.Array, place: np.ndarray) -> jax.Array:
        start = int(place.min(initial=len(vector)))
        return vector[start : start + place.size].reshape(place.shape)

    found: dict[Key, Any] = {
        (f"{name}_norm", subtree): part(roots, place)
        for (name, subtree), place in places.items()
        if subtree
    }
    paired = [x for name, x in places if x and name == "update" and ("param", x) in places]
    partners = np.arange(len(roots))
    for subtree in paired:
        partners[places["update", subtree]] = places["param", subtree]
    # A bias that starts at 0 must not make a healthy run report non-finite values.
    sizes = roots[partners]
    ratios, has_size = roots / jnp.where(sizes == 0, 1, sizes), sizes != 0
    for subtree in paired:
        place = places["update", subtree]
        found["update_ratio", subtree] = Masked(part(ratios, place), part(has_size, place))
    return found


def _floats(tree: Any) -> dict[str, jax.Array]:
    found = keys.walk(tree, lambda node: isinstance(node, jax.Array))
    return {
        path: jnp.asarray(leaf)
        for path, leaf, _ in found
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
    }


def _check_stack(name: str, axis: int, members: Sequence[Leaf], paths: Sequence[str]) -> None:
    shapes = sorted({leaf.shape for leaf in members})
    sizes = {shape[axis] if -len(shape) <= axis < len(shape) else None for shape in shapes}
    if not any(keys.is_under(path, name) for path in paths):
        hint = keys.suggestion(name, {x for path in paths for x in (path, *keys.parents(path))})
        warnings.warn(
            f"watch got stacked={name!r}, which the parameters lack. {hint}", stacklevel=5
        )
    elif len(sizes) > 1 or None in sizes:
        raise ValueError(
            f"watch got stacked={name!r}, but the arrays under it have the shapes {shapes}. All "
            f"must have the layers on axis {axis}. Or pass stacked={{{name!r}: axis}}."
        )


def _own_part(arrays: Sequence[jax.Array], first: Leaf, layer_axes: Axes) -> jax.Array:
    """What this device adds to the `Squares` of some leaves: `[scales, leaves, *layers]`."""
    squares = unsharded(_squares(arrays, first.layer_axis))
    if first.copies:
        squares = jnp.where(lax.axis_index(first.copies) == 0, squares, 0)
    cut = tuple(axis for axis in layer_axes if axis not in first.copies)
    if first.layer_axis is None or not cut:
        return squares
    is_mine = jnp.arange(lax.axis_size(cut)) == lax.axis_index(cut)
    return jnp.where(is_mine[:, None], squares[:, :, None], 0).reshape(*squares.shape[:2], -1)


@functools.partial(jax.jit, static_argnums=1)  # so that layers of one shape are traced once
def _squares(arrays: Sequence[jax.Array], layer_axis: int | None) -> jax.Array:
    def summed(arrays: Sequence[jax.Array], kept: int) -> list[jax.Array]:
        arrays = [jnp.abs(x) if jnp.iscomplexobj(x) else x for x in arrays]
        axes = tuple(range(kept, arrays[0].ndim)) if kept else None
        found = reduce_elementwise(lambda x: Operands(squares=x), arrays, axes).squares
        return [jnp.stack([jnp.asarray(total) for total in squares]) for squares in found]

    kept = int(layer_axis is not None)
    arrays = [x if layer_axis is None else jnp.moveaxis(x, layer_axis, 0) for x in arrays]
    is_whole = most_shards(arrays) == 1
    if arrays[0].size > MOST_STACKED:
        # A collective may leave a gradient transposed, and for one pass XLA would then copy it.
        passes = [arrays] if is_whole else [[array] for array in arrays]
        return jnp.stack([squares for each in passes for squares in summed(each, kept)], axis=1)
    stack = jnp.stack(arrays)[..., None]
    if is_whole:  # a CPU sums one long axis four times as fast
        stack = lax.collapse(stack, kept + 1)
    return summed([stack], kept + 1)[0]


def _added(squares: jax.Array, rows: Sequence[Sequence[int]]) -> jax.Array:
    """At each scale, the sum of the squares at each row of positions."""
    positions = np.full((len(rows), max(map(len, rows))), -1)
    for padded, row in zip(positions, rows, strict=True):
        padded[: len(row)] = row
    return jnp.where(positions < 0, 0, squares[:, np.maximum(positions, 0)]).sum(-1)
