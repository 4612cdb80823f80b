"""Subclasses that report the calls of one module, for frameworks that cannot intercept them.

The transformations of nnx and equinox take a module apart and build a new one, so it cannot be
known by its `id`. Its class survives them. So the model is copied, and each module of the copy
gets a subclass that knows its path. The model and its classes are never changed.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from jaxmetrics.taps.models.recording import is_public, recorders

MARK = "instrumented at"  # in the name of each subclass, as errors print it

_originals: dict[type, type] = {}


def reporting(
    cls: type, path: str, base: type, parameters: Callable[[Any], Any], **options: Any
) -> type:
    """The subclass that reports to the newest recorder. `base`'s own methods are left alone."""
    return _reporting(cls, path, len(recorders.get()) - 1, base, parameters, **options)


def original(cls: type) -> type:
    return _originals.get(cls, cls)


def copy_as(cls: type, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(cls)
    vars(module).update(attributes)
    return module


@functools.cache  # JAX registers each class for good
def _reporting(
    cls: type, path: str, depth: int, base: type, parameters: Callable[[Any], Any], **options: Any
) -> type:
    def reported(name: str) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            inherited = getattr(super(subclass, self), name)
            if depth >= len(recorders.get()):  # a derivative's rule, traced after the call
                return inherited(*args, **kwargs)
            recorder = recorders.get()[depth]
            return recorder.call(path, name, parameters(self), inherited, args, kwargs)

        return functools.wraps(getattr(cls, name), updated=())(method)

    names = (name for name in dir(cls) if is_public(name) and name not in dir(base))
    members = {x: reported(x) for x in names if _is_method(inspect.getattr_static(cls, x))}
    if not members:  # and equinox accepts no subclass of its `StateIndex`
        return cls
    labels = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__} {MARK} {path!r}"}
    subclass = types.new_class(cls.__name__, (cls,), options, lambda x: x.update(members, **labels))
    _originals[subclass] = cls
    return subclass


def _is_method(member: Any) -> bool:
    binds = hasattr(type(member), "__get__") and not isinstance(member, staticmethod)
    return binds and callable(member)
