"""What one call of an instrumented model does whenever the model calls a module."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxmetrics.core import keys, patterns
from jaxmetrics.core.metric import Metric
from jaxmetrics.taps.models.module_taps import ModuleTap, Output, Padding, Parameters, Start
from jaxmetrics.taps.models.trees import replaced
from jaxmetrics.taps.primitives import bind_tap, bind_tap_grad
from jaxmetrics.taps.taps import callers_line

_OUTPUT, _GRADIENT = "output", "output_grad"

# The recorders of the models that this thread is calling, outermost first.
recorders: contextvars.ContextVar[tuple["Recorder", ...]] = contextvars.ContextVar(
    "recorders", default=()
)
# Part of jit's cache key. A trace that came from the cache would call no module.
_traces = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class Recorder:
    """`instrument`'s arguments, and what it has seen of the model so far.

    Attributes:
        is_state: Whether a node is a framework's own object, whose arrays are no outputs.
        calling: The paths of the modules that have not yet returned, outermost first.
        called: The path of every module that was called.
    """

    key: str
    include: tuple[str, ...]
    metric: Metric
    grads: bool
    mask: jax.Array | None
    is_state: Callable[[Any], bool] = lambda node: False

    def __post_init__(self) -> None:
        self.calling: list[str] = []
        self.called: set[str] = set()
        self.padding = None if self.mask is None else Padding(self.mask.shape)
        self._line = callers_line()
        self._entry: str | None = None
        self._roots: dict[tuple[str, Hashable], str] = {}
        self._contexts = contextlib.ExitStack()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._trace = get_opaque_trace_state()
        bind_tap(Start(self.key, (), lambda *_: {}, self._line, model=self.key), [])
        with self._contexts:
            token = recorders.set((*recorders.get(), self))
            self._contexts.callback(recorders.reset, token)
            self._contexts.enter_context(_traces(object()))
            yield

    def forget_traces(self) -> None:
        """Keeps JAX from reusing the trace that is being made, in which the paths are fixed."""
        if get_opaque_trace_state() != self._trace:
            self._contexts.enter_context(_traces(object()))

    def root_of(self, model: Hashable, name: str) -> str:
        """The path of an `apply`, in which the framework's own paths start again.

        The first has the empty path. A different model goes under `name`, in the calling module.
        """
        parent = self.calling[-1] if self.calling else ""
        if (parent, model) not in self._roots:
            numbered = itertools.chain([name], (f"{name}~{n}" for n in itertools.count(2)))
            taken = {*self._roots.values(), *self.called}
            paths = (keys.join(parent, each) for each in numbered)
            self._roots[parent, model] = next(x for x in paths if x not in taken) if taken else ""
        return self._roots[parent, model]

    def call(
        self, path: str, method: str, parameters: Any, function: Callable, args: tuple, kwargs: dict
    ) -> Any:
        """The result of a module's method, which is tapped unless the module called it itself."""
        self.called.add(path)
        traced = [x for x in jax.tree.leaves(parameters) if isinstance(x, jax.Array)]
        if traced:
            mark = Parameters(self.key, (), lambda *_: {}, self._line, model=self.key, path=path)
            bind_tap(mark, traced)
        is_own = self.calling[-1:] == [path]
        if not (path or self._entry):
            self._entry = method
        self.calling.append(path)
        try:
            result = function(*args, **kwargs)
        finally:
            self.calling.pop()
        if is_own or not any(patterns.matches(path, pattern) for pattern in self.include):
            return result
        is_main = method == ("__call__" if path else self._entry)
        return self._tapped(path, "" if is_main else method, result, (args, kwargs))

    def _tapped(self, path: str, method: str, result: Any, arguments: Any) -> Any:
        outputs = self._floats(result)
        # BERT has modules named "output", whose keys would collide with their parents' results.
        parts = (f"{x}_" if x in (_OUTPUT, _GRADIENT) else x for x in (*path.split("/"), method))
        parent = keys.join(self.key, *parts)
        given = set(map(id, self._floats(arguments).values()))
        mask = [] if self.mask is None else [self.mask]
        of_module = functools.partial(
            ModuleTap, line=self._line, metric=self.metric, model=self.key, path=path
        )

        def tap(kind: str, name: str, array: jax.Array) -> ModuleTap:
            key = keys.join(parent, kind, name if len(outputs) > 1 else "")
            output = Output(array.shape, self.padding, hides_minus_infinity=kind == _OUTPUT)
            return of_module(key, ("",), output, is_gradient=kind == _GRADIENT)

        # The gradients of an array's uses must be added in the same order as without taps. So one
        # that is returned twice stays one array, and one that was passed in is not replaced.
        new: dict[int, jax.Array] = {}
        for name, array in outputs.items():
            bind_tap(tap(_OUTPUT, name, array), [array, *mask])
            if self.grads and id(array) not in given:
                latest = new.get(id(array), array)
                new[id(array)] = bind_tap_grad(tap(_GRADIENT, name, array), [latest, *mask])
        return replaced(result, lambda _, node: new.get(id(node), node), self._is_leaf)

    def _floats(self, tree: Any) -> dict[str, jax.Array]:
        found = {}

        def note(name: str, node: Any) -> Any:
            if not self.is_state(node) and jnp.issubdtype(node.dtype, jnp.floating):
                found[name] = node
            return node

        replaced(tree, note, self._is_leaf)
        return found

    def _is_leaf(self, node: Any) -> bool:
        return self.is_state(node) or isinstance(node, jax.Array)


def is_public(method: str) -> bool:
    return method == "__call__" or not method.startswith("_")


def shapes_of(parameters: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(parameters)
    return structure, tuple(map(jnp.shape, leaves))
