"""Takes the traced arrays out of a tree, and puts others in their place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def take_traced(tree: Any) -> tuple[list[jax.Array], Callable[..., Any]]:
    """The tree's distinct JAX arrays, and a function that rebuilds it around new ones.

    Other leaves stay on the host, where text survives and integers keep all their bits. The
    function's second argument may change them. Leaves that were one object remain one.
    """
    leaves, structure = jax.tree.flatten(tree)
    order = [id(leaf) for leaf in leaves]
    traced = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    others = {id(leaf): leaf for leaf in leaves if id(leaf) not in traced}
    places = list(traced)

    def rebuild(arrays: Sequence[Any], change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
        new = {place: change(leaf) for place, leaf in others.items()}
        new |= zip(places, arrays, strict=True)
        return jax.tree.unflatten(structure, [new[place] for place in order])

    return list(traced.values()), rebuild
