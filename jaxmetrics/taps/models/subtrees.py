"""The parts of a parameter tree that `watch` gives keys, and their norms.

Each array is read once, for its own norm, and XLA joins that pass to the optimizer's. The norms of
all subtrees then come from one small table, so their cost does not grow with their number.
"""

import collections
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core import keys
from jaxmetrics.core.axes import unsharded, varying_axes
from jaxmetrics.core.exact import power_of_two_below
from jaxmetrics.taps.meshes import tracked_axes
from jaxmetrics.taps.models.norms import _on_device

TOTAL = "total"

Axes = tuple[Hashable, ...]


class Leaf(NamedTuple):
    subtree: str  # the path of its key, or "" if it counts only in the total
    array: jax.Array
    layer_axis: int | None
    copies: Axes  # mesh axes along which the devices are known to hold the same array


def first_branching(tree: Any) -> int:
    """The first level at which a tree has several parts, or else 1."""
    levels = zip(*(path.split("/") for path in _floats(tree)), strict=False)
    return next((depth for depth, parts in enumerate(levels, 1) if len(set(parts)) > 1), 1)


def leaves_of(tree: Any, depth: int, stacked: Mapping[str, int], axes: Axes) -> list[Leaf]:
    arrays, tracked = _floats(tree), tracked_axes(axes) if axes else set()
    # A stacked subtree has a key of its own, so none of its parents can have one.
    taken = {"", *(parent for name in stacked for parent in keys.parents(name))}
    stacks: dict[str, list[Leaf]] = {name: [] for name in stacked}
    leaves = []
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
        leaves.append(Leaf(subtree, array, stacked[stack] if stack else None, copies))
        if stack:
            stacks[stack].append(leaves[-1])
    for name, members in stacks.items():
        _check_stack(name, stacked[name], members, list(arrays))
    return leaves


def norms(
    trees: Mapping[str, Sequence[Leaf]], axes: Axes, layer_axes: Axes
) -> dict[str, dict[str, jax.Array]]:
    """For each tree, the norm of each subtree and of the whole.

    Args:
        axes: The mesh axes along which arrays may be sharded.
        layer_axes: Those of them along which the devices hold different layers.
    """
    pieces, count = [], 0
    members = collections.defaultdict(list)  # for each key, where its arrays' norms will lie
    for name, leaves in trees.items():
        for leaf in leaves:
            pieces.append(_own_part(leaf, layer_axes))
            members[name, leaf.subtree].append(
                count + np.arange(pieces[-1].size).reshape(pieces[-1].shape)
            )
            count += pieces[-1].size
    rows: list[np.ndarray] = []
    places, wholes = {}, collections.defaultdict(list)
    for (name, subtree), each in members.items():
        places[name, subtree] = slice(len(rows), len(rows) + each[0].size), each[0].shape
        wholes[name] += range(len(rows), len(rows) + each[0].size)
        rows += list(np.reshape(each, (len(each), -1)).T)
    parts = _combined(jnp.hstack(pieces), rows, axes)
    totals = _combined(parts, list(wholes.values()), ())
    found = {name: {TOTAL: total} for name, total in zip(wholes, totals, strict=True)}
    for (name, subtree), (place, shape) in places.items():
        if subtree:
            found[name][subtree] = parts[place].reshape(shape)
    return found


def _floats(tree: Any) -> dict[str, jax.Array]:
    found = keys.walk(tree, lambda node: isinstance(node, jax.Array))
    return {
        path: jnp.asarray(leaf)
        for path, leaf, _ in found
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
    }


def _check_stack(name: str, axis: int, members: Sequence[Leaf], paths: Sequence[str]) -> None:
    shapes = sorted({leaf.array.shape for leaf in members})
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


def _own_part(leaf: Leaf, layer_axes: Axes) -> jax.Array:
    """The norm of what this device adds to an array, or to each of its layers."""
    array = lax.stop_gradient(leaf.array)
    is_stacked = leaf.layer_axis is not None
    array = jnp.moveaxis(array, leaf.layer_axis, 0) if is_stacked else array
    norm = unsharded(_on_device([array], int(is_stacked)))
    if leaf.copies:
        norm = jnp.where(lax.axis_index(leaf.copies) == 0, norm, 0)
    cut = tuple(axis for axis in layer_axes if axis not in leaf.copies)
    if is_stacked and cut:
        is_mine = jnp.arange(lax.axis_size(cut)) == lax.axis_index(cut)
        norm = jnp.where(is_mine[:, None], norm, 0).ravel()
    return norm


def _combined(norms: jax.Array, rows: Sequence[Sequence[int]], axes: Axes) -> jax.Array:
    """For each row of positions, the norm of those norms on all devices along `axes`."""
    positions = np.full((len(rows), max(map(len, rows))), -1)
    for padded, row in zip(positions, rows, strict=True):
        padded[: len(row)] = row
    table = jnp.where(positions < 0, 0, norms[np.maximum(positions, 0)])
    # Squares of the norms themselves could overflow or vanish.
    largest = table.max(1)
    unit = power_of_two_below(lax.pmax(largest, axes) if axes else largest)
    squares = jnp.square(table / unit[:, None]).sum(1)
    return jnp.sqrt(lax.psum(squares, axes) if axes else squares) * unit
