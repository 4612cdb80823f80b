"""Lets a collected function change flax nnx objects in place, as it could without `collect`."""

import contextlib
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

_TAG = "jaxmetrics.collect"


@dataclasses.dataclass(frozen=True)
class _Argument:
    """Stands in a result for an object that was passed in."""

    at: int


@contextlib.contextmanager
def made_pure(f: Callable, args: tuple, kwargs: dict) -> Iterator[tuple[Callable, Callable]]:
    """A call of `f` that can be traced, and what turns that call's result into `f`'s.

    nnx refuses to change an object from inside another trace. So `f` gets copies, and what it
    changed in them is written back: no more, since the rest may belong to an outer trace.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # slow to import, and unused unless it has been

    def is_object(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_object)
    objects = {at: leaf for at, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        yield lambda: f(*args, **kwargs), lambda result: result
        return
    graph, state = nnx.split(objects)

    def call() -> tuple[Any, bool, Any]:
        copies = nnx.from_tree(jax.tree.map(lambda x: x, pure), ctxtag=_TAG, is_inner=True)
        given = [copies.get(at, x) for at, x in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, given)
        marks = {id(copy): _Argument(at) for at, copy in copies.items()}
        result = jax.tree.map(lambda x: marks.get(id(x), x), f(*args, **kwargs), is_leaf=is_object)
        new_graph, new_state = nnx.split(copies)
        if new_graph != graph:  # as after `eval()`, which no state can carry
            return result, True, nnx.to_tree(copies, ctxtag=_TAG)
        before, after = (dict(nnx.to_flat_state(each)) for each in (state, new_state))
        changed = {path: x for path, x in after.items() if not _same(before[path], x)}
        return result, False, nnx.from_flat_state(changed)

    def finish(outcome: tuple[Any, bool, Any]) -> Any:
        result, is_whole, changed = outcome
        if is_whole:
            nnx.from_tree(changed, ctxtag=_TAG, is_inner=False)
        else:
            nnx.update(objects, changed)
        return jax.tree.map(lambda x: objects[x.at] if isinstance(x, _Argument) else x, result)

    with nnx.update_context(_TAG):
        pure = nnx.to_tree(objects, ctxtag=_TAG)
        yield call, finish


def _same(before: Any, after: Any) -> bool:
    old, new = jax.tree.leaves(before), jax.tree.leaves(after)
    return len(old) == len(new) and all(map(operator.is_, old, new))
