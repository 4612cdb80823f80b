"""Changes some nodes of a tree that a model's own code goes on to use."""

import collections
import copy
import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxmetrics.core import keys


def replaced(
    tree: Any, change: Callable[[str, Any], Any], is_leaf: Callable[[Any], bool], path: str = ""
) -> Any:
    """The tree with `change(path, node)` in place of each node for which `is_leaf` holds.

    `jax.tree.map` would sort dicts and copy every list, and a model could notice either.
    """
    if is_leaf(tree):
        return change(path, tree)
    is_dict = type(tree) in (dict, collections.defaultdict)
    if is_dict:
        names, old = list(map(str, tree)), list(tree.values())
    else:
        pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
        names = [jax.tree_util.keystr(steps, simple=True) for steps, _ in pairs if steps]
        old = [child for steps, child in pairs if steps]
    paths = (keys.join(path, *name.split("/")) for name in names)
    new = [replaced(child, change, is_leaf, at) for child, at in zip(old, paths, strict=True)]
    if all(map(operator.is_, old, new)):
        return tree
    if not is_dict:
        return jax.tree.unflatten(structure, new)
    changed = copy.copy(tree)
    changed.update(zip(tree, new, strict=True))
    return changed
