"""Calls a copy of an equinox model whose modules report their calls; see `copies.py`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jaxmetrics.taps.models import copies
from jaxmetrics.taps.models.trees import replaced

Module = eqx.Module

_Jitted: Any = type(eqx.filter_jit(abs))


def is_state(node: Any) -> bool:
    """A module that is not the model's, such as a distribution, is a tree like any other."""
    return isinstance(node, eqx.nn.State) or copies.original(type(node)) is not type(node)


def is_model(node: Any) -> bool:
    """Whether it is a module with parameters, and no mere container or transformed function."""
    is_module = isinstance(node, eqx.Module) and callable(node)
    return is_module and any(map(eqx.is_inexact_array, jax.tree.leaves(node)))


def call(model: eqx.Module, method: str, args: tuple, kwargs: dict) -> Any:
    copy = _retyped(model, lambda cls, at: copies.reporting(cls, at, eqx.Module, jax.tree.leaves))
    result = getattr(copy, method)(*args, **kwargs)

    def restored(_: str, node: Any) -> Any:
        is_module = isinstance(node, eqx.Module)
        return _retyped(node, lambda cls, _: copies.original(cls)) if is_module else node

    return replaced(result, restored, is_state)


def _retyped(tree: Any, new_class: Callable[[type, str], type], path: str = "") -> Any:
    def copied(at: str, module: Any) -> Any:
        if isinstance(module, _Jitted):  # which holds its function taken apart
            return eqx.filter_jit(_retyped(module.__wrapped__, new_class, at))
        return copies.copy_as(new_class(type(module), at), _retyped(vars(module), new_class, at))

    return replaced(tree, copied, lambda node: isinstance(node, eqx.Module), path)
