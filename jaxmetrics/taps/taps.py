"""What one tap does to the collected state: the parameter `tap` of its primitive."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import resolve
from jaxmetrics.engine.layout import Entry
from jaxmetrics.engine.metrics import Metrics, declared_for, entries_of, layouts_of
from jaxmetrics.engine.values import Input, Leading, Masked, as_numbers, flatten_inputs
from jaxmetrics.stats.by import By

_ITERATION = "iteration"  # the source from which `by_iteration`'s `By` reads its codes


class Lanes(NamedTuple):
    """The axes that `vmap`s have put before a tap's values, and where the tap really ran."""

    shape: tuple[int, ...]
    masks: list[jax.Array]  # each is a scalar, or is shaped like a leading part of `shape`


class Watched(NamedTuple):
    """What `collect` must know about the `watch` that made a tap, in order to warn."""

    identity: Hashable  # differs between watches of different things
    assumed_cut: tuple[Hashable, ...]  # mesh axes along which it took every array to be sharded


@dataclasses.dataclass(frozen=True, eq=False)
class Tap:
    """Logs a tree of values. It outlives the tracers of those values, so it holds none.

    Attributes:
        key: The parent of the values.
        names: The values that are logged, relative to `key`. A lone array has the name "".
        rebuild: Makes a dict of the values, by name, from the primitive's operands.
        line: The file and line of the user's call.
        metric: As in `tap`, and so is `by_iteration`.
        declaration: A tree of metrics to declare under `key`, in place of `metric`.
        check_lanes: Is told the number of lanes, while tracing.
        copies: Mesh axes along which the devices hold copies of the values, which count once.
        has_full_key: Whether `key` includes the scopes around the tap already.
    """

    key: str
    names: tuple[str, ...]
    rebuild: Callable[..., dict[str, Any]]
    line: tuple[str, int]
    metric: Metric | None = None
    by_iteration: bool = False
    declaration: Any = None
    check_lanes: Callable[[int], None] | None = None
    copies: tuple[Hashable, ...] = ()
    watched: Watched | None = None
    has_full_key: bool = False

    @classmethod
    def of(cls, key: str, value: Any, **options: Any) -> tuple[Self, list[jax.Array]]:
        """The tap of a value, and the operands of its primitive."""
        leaves = _inputs(key, value)
        traced, rebuild = take_traced(leaves)
        return cls(key, tuple(sorted(leaves)), rebuild, callers_line(), **options), traced

    @property
    def keys(self) -> list[str]:
        """The keys that it logs to, as the user would name them."""
        if self._has_sources:
            return [self.key]
        return [keys.join(self.key, name) for name in self.names]

    def __repr__(self) -> str:
        """Shows the constants too, since `custom_rules` compares jaxprs as text."""
        constants = [np.asarray(x).tolist() for x in jax.tree.leaves(self.rebuild(None))]
        return f"{self.keys}{constants or ''}"

    def check_batchable(self) -> None:
        pass

    def under(self, prefix: str) -> Self:
        if self.has_full_key or not prefix:
            return self
        return dataclasses.replace(self, key=keys.join(prefix, self.key), has_full_key=True)

    def without(self, skip: Sequence[str]) -> Self | None:
        """The tap of the values that are not at or under these keys, if there are any."""
        if self._has_sources:
            return None if under_any(self.key, skip) else self
        names = tuple(x for x in self.names if not under_any(keys.join(self.key, x), skip))
        if names == self.names:
            return self
        declaration = _pruned(self.key, self.declaration, skip)
        return dataclasses.replace(self, names=names, declaration=declaration) if names else None

    def declare(self, metrics: Metrics, iterations: int | None) -> Metrics:
        """The state with this tap's keys. `iterations` is the length of `by_iteration`'s scan."""
        if self.declaration is not None:
            return metrics.declare({self.key: self.declaration})
        outline = dict.fromkeys(self.names, 0)
        if iterations is None:
            return declared_for(metrics, self.key, outline.get("", outline), self.metric)
        for key in self.keys:
            metric = _by_iteration(key, self.metric, iterations, entries_of(metrics).get(key))
            metrics = declared_for(metrics, key, {_ITERATION: 0}, metric)
        return metrics

    def readers(self, metrics: Metrics) -> dict[str, str]:
        """Each declared key that this tap feeds, and the key by which to tell the user of it."""
        found = {}
        for source in map(self._source, self.names):
            for layout in layouts_of(metrics):
                for entry in layout.readers.get(source, ()):
                    is_own = keys.is_under(entry.key, self.key)
                    found[entry.key] = entry.key if is_own else source
        return found

    def apply(self, metrics: Metrics, operands: Sequence, lanes: Lanes, iteration: Any) -> Metrics:
        """One tick of this tap's keys."""
        if self.check_lanes is not None:
            self.check_lanes(math.prod(lanes.shape))
        leaves = _with_lanes(self.rebuild, operands, lanes)
        values = [(self._source(name), leaves[name]) for name in self.names]
        if self.by_iteration:
            values += [(f"{key}/{_ITERATION}", iteration) for key in self.keys]
        return metrics.update(keys.unique(values))

    @property
    def _has_sources(self) -> bool:
        return has_sources(self.metric) and self.names != ("",)

    def _source(self, name: str) -> str:
        is_wrapped = self.by_iteration and not self._has_sources
        return keys.join(self.key, name, "value" if is_wrapped else "")


@dataclasses.dataclass(frozen=True, eq=False)
class StateCall:
    """Replaces the whole state with `function(state, ...)`; see `calls.on_collected`."""

    name: str
    function: Callable[..., Metrics]
    rebuild: Callable[..., tuple[tuple, dict[str, Any]]]
    line: tuple[str, int]

    @property
    def keys(self) -> list[str]:
        return [self.name]

    def __repr__(self) -> str:
        return self.name

    def check_batchable(self) -> None:
        raise ValueError(
            f"{self.name} is under a vmap inside collect, where the whole batch shares one state. "
            f"Put the vmap around collect, so that each seed has its own, or call {self.name} "
            "after the vmap."
        )

    def under(self, prefix: str) -> Self:
        return self

    def without(self, skip: Sequence[str]) -> Self:
        return self

    def apply(self, metrics: Metrics, operands: Sequence, flags: Sequence[jax.Array]) -> Metrics:
        args, kwargs = self.rebuild(operands)
        for flag in flags:
            kwargs["when"] = jnp.logical_and(as_numbers("when", kwargs["when"]), flag)
        return self.function(metrics, *args, **kwargs)


def take_traced(tree: Any, but: Collection[int] = ()) -> tuple[list[jax.Array], Callable[..., Any]]:
    """The tree's distinct JAX arrays, and a function that rebuilds it around new ones.

    Other leaves stay on the host, where text survives and integers keep all their bits. So do the
    arrays whose `id` is in `but`. The function's second argument may change those leaves, and a
    first argument of None leaves the arrays out. Leaves that were one object remain one.
    """
    leaves, structure = jax.tree.flatten(tree)
    order = [id(leaf) for leaf in leaves]
    traced = {id(x): x for x in leaves if isinstance(x, jax.Array) and id(x) not in but}
    others = {id(leaf): leaf for leaf in leaves if id(leaf) not in traced}
    places = list(traced)

    def rebuild(arrays: Sequence[Any] | None, change: Callable[[Any], Any] = lambda x: x) -> Any:
        new = {place: change(leaf) for place, leaf in others.items()}
        new |= dict.fromkeys(places) if arrays is None else zip(places, arrays, strict=True)
        return jax.tree.unflatten(structure, [new[place] for place in order])

    return list(traced.values()), rebuild


def callers_line() -> tuple[str, int]:
    """The file and line from which this package was called. `self_check` stands in for a user."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        if frame.f_globals["__name__"].endswith(".self_check"):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def has_sources(metric: Any) -> bool:
    return isinstance(metric, Metric) and bool(resolve(metric).sources)


def under_any(key: str, parents: Sequence[str]) -> bool:
    """Whether a key is one of `parents`, or lies under one."""
    return any(keys.is_under(key, parent) for parent in parents)


def several_keys(given: Any) -> tuple[str, ...]:
    """An argument that is one key or several, as a tuple."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(keys.as_key, given if is_several else (given,)))


def _inputs(key: str, tree: Any) -> dict[str, Input]:
    """The arrays of a tree by relative key, each with all the masks and weights around it.

    What was one object, such as a weight of several sources, stays one.
    """
    seen: dict[int, tuple[Any, Any]] = {}

    def array(key: str, noun: str, given: Any) -> Any:
        if id(given) not in seen:
            seen[id(given)] = given, as_numbers(f"The {noun} of {key!r}", given)
        return seen[id(given)][1]

    return {
        full.removeprefix(key).removeprefix("/"): each.around(
            array(full, "value", each.value), functools.partial(array, full)
        )
        for full, each in flatten_inputs(tree, key=key).items()
    }


def _with_lanes(rebuild: Callable[..., Any], operands: Sequence, lanes: Lanes) -> dict[str, Any]:
    """The values with the lanes as leading axes of every array, masked to the lanes that ran."""
    if not (lanes.shape or lanes.masks):
        return rebuild(operands)
    leaves = rebuild(operands, lambda x: np.broadcast_to(x, lanes.shape + x.shape))
    # A mask or weight that was a scalar now has the lanes' axes alone.
    scalars = {id(x): Leading(x) for x in jax.tree.leaves(leaves) if x.ndim == len(lanes.shape)}
    masks = list(map(Leading, lanes.masks))

    def in_lanes(given: Input) -> Any:
        aligned: Any = given.around(given.value, lambda _, array: scalars.get(id(array), array))
        return functools.reduce(Masked, masks, aligned)

    return {name: in_lanes(given) for name, given in leaves.items()}


def _pruned(key: str, declaration: Any, skip: Sequence[str]) -> Any:
    if not isinstance(declaration, Mapping):
        return declaration
    full = {name: keys.join(key, keys.as_key(name)) for name in declaration}
    kept = (name for name in declaration if not under_any(full[name], skip))
    return {name: _pruned(full[name], declaration[name], skip) for name in kept}


def _by_iteration(key: str, metric: Metric | None, iterations: int, known: Entry | None) -> By:
    if known is None:
        return By(_ITERATION, metric or Mean(), iterations)
    if not (isinstance(known.metric, By) and known.metric.source == _ITERATION):
        raise ValueError(
            f"Key {key!r} is tapped with by_iteration=True, but is already declared or tapped "
            f"without it, as {known.metric!r}. Let the tap declare it, or use another key."
        )
    if known.metric.groups != iterations:
        raise ValueError(
            f"Key {key!r} is tapped with by_iteration=True in a scan of {iterations} iterations, "
            f"but already has {known.metric.groups}. Give each length a key or scope of its own."
        )
    return By(_ITERATION, metric or known.metric.metric, iterations)
