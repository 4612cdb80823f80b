"""Refuses a function that holds nnx or equinox modules, whose calls nothing can intercept."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax


def refuse_modules(function: Any, arguments: Any, is_module: Callable[[Any], bool]) -> None:
    """Looks in the arguments, and in what the function and its file's other functions refer to."""
    seen: dict[int, Any] = {}  # which keeps each alive, so that no `id` is used again
    file = None
    waiting = [arguments, function]
    while waiting:
        tree = waiting.pop()
        for node in jax.tree.leaves(tree, is_leaf=lambda x: is_module(x) or isinstance(x, dict)):
            if isinstance(node, dict):  # JAX would sort its keys, and not all can be
                waiting += [] if id(node) in seen else [list(node.values())]
                seen[id(node)] = node
            elif is_module(node):
                raise ValueError(
                    f"instrument cannot see the calls of the {type(node).__name__} that this "
                    "function holds, an nnx or equinox module. Instrument each model on its own, "
                    "as in instrument(actor.apply, 'actor') and instrument(critic, 'critic'), or "
                    "name the linen or Haiku modules to log with include."
                )
            elif callable(node) and not isinstance(node, type) and id(node) not in seen:
                seen[id(node)] = node
                if inspect.isfunction(node) and not hasattr(node, "__wrapped__"):
                    file = file or node.__module__
                waiting += _held_by(node, file)


def _held_by(node: Any, file: str | None) -> Iterator[Any]:
    if isinstance(node, functools.partial):
        yield from (node.args, node.keywords, node.func)
    elif inspect.ismethod(node):
        yield from (node.__self__, _attributes(node.__self__), node.__func__)
    elif not inspect.isfunction(node):
        yield _attributes(node)
    elif hasattr(node, "__wrapped__"):
        yield node.__wrapped__
    elif node.__module__ == file:
        yield from _variables(node)


def _attributes(node: Any) -> list[Any]:
    return list(getattr(node, "__dict__", {}).values())


def _variables(function: Any) -> list[Any]:
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # a variable that has no value yet
        return []
    return [*found.nonlocals.values(), *found.globals.values()]
