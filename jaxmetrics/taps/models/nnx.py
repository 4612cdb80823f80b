"""Calls a copy of a flax nnx model whose modules report their calls; see `copies.py`.

The copy shares the model's variables, so batch statistics, random streams and caches are updated in
place. Attributes that it gains or loses are handed to the model after the call.
"""

from typing import Any

import jax
from flax import nnx

from jaxmetrics.core import keys
from jaxmetrics.taps.models import copies
from jaxmetrics.taps.models.trees import replaced

Module = nnx.Module


def is_state(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def is_model(node: Any) -> bool:
    """Whether it is a module, or the graph from which `nnx.merge` makes one."""
    if isinstance(node, nnx.GraphDef):
        types = (getattr(each, "type", None) for each in node.nodes)
        return any(isinstance(x, type) and issubclass(x, nnx.Module) for x in types)
    return isinstance(node, nnx.Module)


def call(model: nnx.Module, method: str, args: tuple, kwargs: dict) -> Any:
    made: dict[int, Any] = {}  # by the `id` of the original
    originals: dict[int, Any] = {}  # by the `id` of the copy

    def copied(path: str, node: Any) -> Any:
        if isinstance(node, nnx.Variable):
            return node
        if id(node) not in made:
            cls = type(node)
            if isinstance(node, nnx.Module):
                is_pytree = jax.tree_util.is_tree_node(cls)
                cls = copies.reporting(cls, path, nnx.Module, _parameters, pytree=is_pytree)
            copy = made[id(node)] = copies.copy_as(cls, vars(node))
            originals[id(copy)] = node
            for name in sorted(
                vars(node)
            ):  # nnx gives a shared module its first path in this order
                at = keys.join(path, *name.split("/"))
                vars(copy)[name] = replaced(vars(node)[name], copied, is_state, at)
        return made[id(node)]

    def restored(_: str, node: Any) -> Any:
        if id(node) not in originals and isinstance(node, nnx.Pytree):  # made during the call
            originals[id(node)] = node
            object.__setattr__(node, "__class__", copies.original(type(node)))
            vars(node).update(replaced(vars(node), restored, is_state))
        return originals.get(id(node), node)

    root = copied("", model)
    before = {id(copy): dict(vars(copy)) for copy in made.values()}
    result = getattr(root, method)(*args, **kwargs)
    for copy in made.values():
        old, new, own = before[id(copy)], vars(copy), vars(originals[id(copy)])
        for name in old.keys() - new.keys():
            del own[name]
        changed = {name: x for name, x in new.items() if name not in old or old[name] is not x}
        own.update(replaced(changed, restored, is_state))
    return replaced(result, restored, is_state)


def _parameters(module: nnx.Module) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Param)]
