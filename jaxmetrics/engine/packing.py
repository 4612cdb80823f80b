"""Stores all of a state's scalars in one vector of 32-bit words.

Dispatch, transfers and collectives cost per array, so fewer arrays make a cheaper step. Larger
leaves stay apart, where the compiler can update them in place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import Array

_SCALARS_PER_KERNEL = 32
_MOST_FUSED = 8  # operands of a concatenation

WORDS = "words"
Arrays = dict[str, Array]


def stack(arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, but XLA would give each operand of a wide one a kernel of its own."""
    # JAX's own fails under a `vmap` over an Explicit mesh axis, if any array is a constant.
    if not arrays[0].ndim and len(arrays) > _SCALARS_PER_KERNEL:
        starts = range(0, len(arrays), _SCALARS_PER_KERNEL)
        blocks = [_selected(arrays[at : at + _SCALARS_PER_KERNEL]) for at in starts]
        return jax.lax.concatenate(blocks, 0)
    rows = [jax.lax.expand_dims(array, (0,)) for array in arrays]
    return jax.lax.concatenate(rows, 0) if arrays[0].ndim else _overlaid(rows)


def _selected(scalars: Sequence[Array]) -> Array:
    """XLA fuses a selection with all that computes its cases, and with its neighbours."""
    cases = [jax.lax.broadcast(scalar, (len(scalars),)) for scalar in scalars]
    return jax.lax.select_n(jax.lax.iota(np.int32, len(scalars)), *cases)


def _overlaid(rows: Sequence[Array]) -> Array:
    """Overlays narrow concatenations, which for a few scalars is less work than a selection."""
    size = len(rows)
    if size <= _MOST_FUSED:
        return jax.lax.concatenate(rows, 0)

    def placed(start: int) -> Array:
        part = jax.lax.concatenate(rows[start : start + _MOST_FUSED], 0)
        return jax.lax.pad(part, np.zeros((), part.dtype), [(start, size - start - len(part), 0)])

    whole = placed(0)
    for start in range(_MOST_FUSED, size, _MOST_FUSED):
        whole = jnp.where(jax.lax.iota(np.int32, size) < start, whole, placed(start))
    return whole


def named_leaves(tree: Any) -> Arrays:
    """The leaves of a state, by their paths."""
    paths, _ = jax.tree.flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in paths}


def describe(state: Any) -> list[str]:
    """The path, dtype and shape of each leaf. Checkpoints store this."""
    return [f"{name}:{leaf.dtype}{list(leaf.shape)}" for name, leaf in named_leaves(state).items()]


class Packing:
    """Converts between one state and its stored arrays, given the state's abstract value."""

    def __init__(self, template: Any, owner: str) -> None:
        self.template = template
        self.leaves = named_leaves(template)
        self._owner = owner
        self._structure: Any = jax.tree.structure(template)
        is_wide = any(_word_count(leaf) > 1 for leaf in self.leaves.values())
        if is_wide and jax.default_backend() == "tpu":
            raise TypeError(
                f"The state of {owner} has 64-bit numbers, whose bits a TPU cannot store as words. "
                "Switch jax_enable_x64 off: sums and counts are exact without it."
            )
        if not all(leaf.size for leaf in self.leaves.values()):
            raise ValueError(f"The state of {owner} has a zero-size array. Remove it from init().")

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves.values())

    def pack(self, state: Any) -> Arrays:
        state = jax.tree.map(jnp.asarray, state)
        expected, got = describe(self.template), describe(state)
        if expected == got:
            expected, got = self._structure, jax.tree.structure(state)
        if expected != got:
            raise TypeError(
                f"The methods of {self._owner} must return a state with the structure, shapes and "
                f"dtypes of init(). Expected {expected}, but got {got}."
            )
        arrays, words = {}, []
        for name, leaf in named_leaves(state).items():
            if not _word_count(leaf):
                arrays[name] = leaf.astype(leaf.dtype)  # drops a weak type
            elif leaf.dtype == bool:
                words.append(leaf.astype(jnp.uint32))
            else:
                bits = jax.lax.bitcast_convert_type(leaf, jnp.uint32)
                words += list(bits) if bits.ndim else [bits]
        return {WORDS: stack(words), **arrays}

    def unpack(self, arrays: Arrays) -> Any:
        """One state from JAX's arrays, or any stack of them from NumPy's."""
        words = arrays[WORDS]
        scalar: Any = _host_scalar if isinstance(words, np.ndarray) else _scalar
        return self._structure.unflatten(
            [scalar(words, *place) if place else arrays[name] for name, place in self._places]
        )

    @functools.cached_property
    def _places(self) -> list[tuple[str, tuple[int, int, np.dtype] | None]]:
        """Where each leaf starts and stops among the words, and its dtype."""
        places, start = [], 0
        for name, leaf in self.leaves.items():
            stop = start + _word_count(leaf)
            places.append((name, (start, stop, leaf.dtype) if stop > start else None))
            start = stop
        return places


def _scalar(words: Array, start: int, stop: int, dtype: np.dtype) -> Array:
    part = jax.lax.slice(words, (start,), (stop,))
    if stop == start + 1:  # a reshape would lose the mesh axis of a leading axis of size 1
        part = jax.lax.squeeze(part, (0,))
    return part != 0 if dtype.kind == "b" else jax.lax.bitcast_convert_type(part, dtype)


def _host_scalar(words: np.ndarray, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    if stop > start + 1:
        return np.ascontiguousarray(words[..., start:stop]).view(dtype)[..., 0]
    return words[..., start] != 0 if dtype.kind == "b" else words[..., start].view(dtype)


def _word_count(leaf: Array) -> int:
    """How many words a leaf takes, or 0 if it is stored apart."""
    if leaf.ndim:
        return 0
    return 1 if leaf.dtype == bool else leaf.dtype.itemsize // 4
