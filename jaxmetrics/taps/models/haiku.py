"""Reports the calls of Haiku modules, through `hk.intercept_methods`.

Names start again in each `apply`, as in the one that `hk.layer_stack` makes of a layer. An `apply`
is known by its parameters, and if those were lifted, it goes under the path that they have outside.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import haiku as hk

from jaxmetrics.core import keys
from jaxmetrics.taps.models.recording import Recorder, is_public, shapes_of


def intercepting(recorder: Recorder) -> contextlib.AbstractContextManager:
    lifted: dict[frozenset[str], str] = {}  # the latest lift of parameters with these names
    paths: dict[tuple[frozenset[str], int], str] = {}
    alive = []  # so that no `id` is used again

    def identity(params: hk.Params) -> tuple[frozenset[str], int]:
        alive.append(next((x for module in params.values() for x in module.values()), None))
        return frozenset(params), id(alive[-1])

    def path_of_apply(params: hk.Params) -> str:
        names, _ = found = identity(params)
        if found not in paths and names in lifted:  # as a scan slices them
            paths[found] = lifted[names]
        elif found not in paths:
            paths[found] = recorder.root_of(shapes_of(params), "apply")
        return paths[found]

    def intercept(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module, name = context.module, context.method_name
        if not is_public(name) or hk.running_init():
            return method(*args, **kwargs)
        params = hk.get_params()
        root = path_of_apply(params)
        if type(module).__name__ == "LiftingModule":  # which returns parameters, and is no layer
            inner, state = method(*args, **kwargs)
            lifted[frozenset(inner)] = paths[identity(inner)] = keys.join(root, module.prefix_name)
            return inner, state
        own = [x for at, x in params.items() if keys.is_under(at, module.module_name)]
        is_outermost = "/" not in module.module_name
        parameters = own or (params if is_outermost else None)
        try:
            path = keys.join(root, module.module_name)
            return recorder.call(path, name, parameters, method, args, kwargs)
        finally:
            recorder.forget_traces()

    return hk.intercept_methods(intercept)
