"""Lets a collected function change flax nnx objects in place, as it could without `collect`."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax


def made_pure(f: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[Callable, Callable]:
    """A call of `f` that can be traced, and what turns that call's result into `f`'s.

    nnx refuses to change an object from inside another trace. So `f` gets copies, and what it
    changed in them is written back.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # slow to import, and unused unless it has been

    def is_object(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_object)
    objects = {at: leaf for at, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return lambda: f(*args, **kwargs), lambda result: result
    graph, state = nnx.split(objects)

    def call() -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        given = [copies.get(at, x) for at, x in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, given)
        result = f(*args, **kwargs)
        before, after = (dict(nnx.to_flat_state(each)) for each in (state, nnx.state(copies)))
        changed = {path: x for path, x in after.items() if not _same(before.get(path), x)}
        return result, nnx.from_flat_state(changed)

    def finish(outcome: tuple[Any, Any]) -> Any:
        result, changed = outcome
        nnx.update(objects, changed)
        return result

    return call, finish


def _same(before: Any, after: Any) -> bool:
    old, new = jax.tree.leaves(before), jax.tree.leaves(after)
    return len(old) == len(new) and all(map(operator.is_, old, new))
