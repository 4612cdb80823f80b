"""Reports the calls of flax linen modules, through `nn.intercept_methods`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import linen as nn

from jaxmetrics.core import keys
from jaxmetrics.taps.models.recording import Recorder, is_public, shapes_of


class _Apply(NamedTuple):
    """A call of `apply` that has not returned."""

    root: type | None  # of the module on which it was called, if that is known
    path: str


def intercepting(recorder: Recorder) -> contextlib.AbstractContextManager:
    applies = [_Apply(None, "")]

    def apply_of(top: nn.Module) -> _Apply:
        # Inside a lifted transformation, a module keeps its path but loses its parents.
        if top.path or type(top) is applies[-1].root:
            return applies[-1]
        name = top.name or type(top).__name__
        model: tuple = type(top), name, shapes_of(top.variables.get("params"))
        return _Apply(type(top), recorder.root_of(model, name))

    def intercept(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module, name = context.module, context.method_name
        is_method = hasattr(type(module), name)  # and no function that a transformation lifts
        if module.scope is None or name == "setup" or not (is_method and is_public(name)):
            return method(*args, **kwargs)
        family = [module]
        while isinstance(family[-1].parent, nn.Module):
            family.append(family[-1].parent)
        applies.append(apply_of(family[-1]))
        path = keys.join(applies[-1].path, *module.path)
        if hasattr(module, "nnx_class"):
            warnings.warn(
                f"instrument cannot see the nnx modules inside {path or 'the model'!r}, which is a "
                "ToLinen. To log them, instrument the nnx module itself.",
                stacklevel=2,
            )
        parameters = next(filter(None, (each.variables.get("params") for each in family)), None)
        try:
            return recorder.call(path, name, parameters, method, args, kwargs)
        finally:
            applies.pop()
            recorder.forget_traces()

    return nn.intercept_methods(intercept)
