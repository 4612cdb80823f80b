"""Stores all of a state's scalars in one vector of 32-bit words.

Dispatch, transfers and collectives cost per array, so fewer arrays make a cheaper step. Larger
leaves stay apart, where the compiler can update them in place.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxmetrics.core.exact import Array

WORDS = "words"
Arrays = dict[str, Array]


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
        self._structure = jax.tree.structure(template)
        if not all(leaf.size for leaf in self.leaves.values()):
            raise ValueError(f"The state of {owner} has a zero-size array. Remove it from init().")

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves.values())

    def pack(self, state: Any) -> Arrays:
        state = jax.tree.map(jnp.asarray, state)
        try:
            chex.assert_trees_all_equal_shapes_and_dtypes(state, self.template)
        except AssertionError as error:
            raise TypeError(
                f"The methods of {self._owner} must return a state with the structure, shapes and "
                f"dtypes of init(). Expected {describe(self.template)}, but got {describe(state)}."
            ) from error
        arrays, words = {}, []
        for name, leaf in named_leaves(state).items():
            if not _word_count(leaf):
                arrays[name] = leaf.astype(leaf.dtype)  # drops a weak type
            elif leaf.dtype == bool:
                words.append(leaf.astype(jnp.uint32)[None])
            else:
                words.append(jax.lax.bitcast_convert_type(leaf, jnp.uint32).reshape(-1))
        return {WORDS: jnp.concatenate(words), **arrays}

    def unpack(self, arrays: Arrays) -> Any:
        leaves, start = [], 0
        for name, leaf in self.leaves.items():
            count = _word_count(leaf)
            if not count:
                leaves.append(arrays[name])
                continue
            words = jax.lax.slice(arrays[WORDS], (start,), (start + count,))
            words = words.reshape(()) if count == 1 else words
            is_flag = leaf.dtype == bool
            leaves.append(
                words != 0 if is_flag else jax.lax.bitcast_convert_type(words, leaf.dtype)
            )
            start += count
        return jax.tree.unflatten(self._structure, leaves)


def _word_count(leaf: Array) -> int:
    """How many words a leaf takes, or 0 if it is stored apart."""
    if leaf.ndim:
        return 0
    return 1 if leaf.dtype == bool else leaf.dtype.itemsize // 4
