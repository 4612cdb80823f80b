"""What one tap does to the collected state: the parameter `tap` of its primitive."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys, patterns
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import resolve
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.layout import Entry, entry_for
from jaxmetrics.engine.metrics import Metrics, layouts_of, logged_entries
from jaxmetrics.engine.routing import feed_of, readers_of
from jaxmetrics.engine.values import Leading, Masked, as_numbers, flatten_inputs
from jaxmetrics.stats.by import By
from jaxmetrics.stats.magnitude import Magnitude

_ITERATION = "iteration"  # the source from which `by_iteration`'s `By` reads its codes


class Lanes(NamedTuple):
    """The axes that `vmap`s have put before a tap's values, and where the tap really ran."""

    shape: tuple[int, ...]
    masks: list[jax.Array]  # each is a scalar, or is shaped like a leading part of `shape`


class Watched(NamedTuple):
    """What `collect` must know about the `watch` that made a tap.

    Attributes:
        identity: Differs between watches of different things, which get different keys.
        check: Is told the local shape and spec of each input of the `shard_map`s around the tap.
    """

    identity: Hashable
    check: Callable[[list[tuple[tuple[int, ...], jax.P]]], None]


class Reader(NamedTuple):
    """A declared key that a tap feeds.

    Attributes:
        name: By which to tell the user of it.
        names: For each of its sources that the tap has, the tap's name for that value.
        is_layered: Whether it is a `By` that the tap declared, to keep iterations apart.
    """

    entry: Entry
    name: str
    names: dict[str, str]
    is_layered: bool

    @property
    def unlayered(self) -> Entry:
        """What it measures in one iteration."""
        key, metric, sources = self.entry.key, self.entry.metric, self.entry.sources
        return Entry(key, vars(metric)["metric"], sources[:-1]) if self.is_layered else self.entry

    def feed(
        self, entry: Entry, inputs: Mapping[str, Feed | Masked], layer: jax.Array | int
    ) -> Feed:
        """The checked feed of `entry` or `unlayered`, from the tap's values by name."""
        values = {source: inputs[name] for source, name in self.names.items()}
        iteration = {f"{entry.key}/{_ITERATION}": layer} if self.is_layered else {}
        return feed_of(entry, flatten_inputs(values | iteration), over_time=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Tap:
    """Logs a tree of values. It outlives the tracers of those values, so it holds none.

    Attributes:
        key: The parent of the values.
        names: The values that are logged, relative to `key`. A lone array has the name "".
        rebuild: Makes a dict of the values, by name, from the primitive's operands.
        line: The file and line of the user's call.
        metric: As in `tap`, and so is `by_iteration`.
        loops: For each scan around the tap, innermost first, whether to keep its iterations apart.
            Those that are kept apart give one axis together. Any further scans are pooled.
        declaration: A tree of metrics to declare under `key`, in place of `metric`.
        copies: Axes of a `shard_map` around `collect`, along which the values count only once.
        has_full_key: Whether `key` includes the scopes around the tap already.
    """

    key: str
    names: tuple[str, ...]
    rebuild: Callable[..., dict[str, Feed]]
    line: tuple[str, int]
    metric: Metric | None = None
    by_iteration: bool = False
    loops: tuple[bool, ...] = ()
    declaration: Any = None
    copies: tuple[Hashable, ...] = ()
    watched: Watched | None = None
    is_gradient: bool = False
    has_full_key: bool = False

    @classmethod
    def of(
        cls, key: str, value: Any, first: jax.Array | None = None, **options: Any
    ) -> tuple[Self, list[jax.Array]]:
        """The tap of a value, and the operands of its primitive, which start with `first`."""
        leaves = _inputs(key, value)
        sources = resolve(options["metric"]).sources if has_sources(options.get("metric")) else ()
        if list(leaves) == [""] and len(sources) == 1 and keys.as_key(sources[0]) != key:
            leaves = {keys.as_key(sources[0]): leaves[""]}
        operands, rebuild = take_traced((first, leaves))

        def rebuild_leaves(*arguments: Any) -> dict[str, Feed]:
            return rebuild(*arguments)[1]

        return cls(key, tuple(sorted(leaves)), rebuild_leaves, callers_line(), **options), operands

    @property
    def apart(self) -> tuple[bool, ...]:
        """`loops`, also for `by_iteration`."""
        return (True,) if self.by_iteration else self.loops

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

    def batched(self, size: int, dims: Sequence[int | None]) -> Self:
        """The tap under one more `vmap`, which maps these axes of its operands."""
        return self

    def under(self, prefix: str) -> Self:
        if self.has_full_key or not prefix:
            return self
        return dataclasses.replace(self, key=keys.join(prefix, self.key), has_full_key=True)

    def without(self, is_dropped: Callable[[str], bool]) -> Self | None:
        """The tap of the values whose keys are not dropped, if there are any."""
        if self._has_sources:
            return None if is_dropped(self.key) else self
        names = tuple(x for x in self.names if not is_dropped(keys.join(self.key, x)))
        if names == self.names:
            return self
        declaration = _pruned(self.key, self.declaration, is_dropped)
        return dataclasses.replace(self, names=names, declaration=declaration) if names else None

    def entries(
        self, known: Mapping[str, Entry], read: Container[str], iterations: int | None
    ) -> list[Entry]:
        """The keys to declare, beside the `known` ones and the names that those `read`.

        `iterations` is the number that the tap keeps apart, if it keeps any.
        """
        default = Magnitude() if self.is_gradient else Mean()
        if iterations is not None:
            metrics = {
                x: _layered(x, self.metric, default, iterations, known.get(x)) for x in self.keys
            }
            return [entry_for(key, by, key, own=f"{key}/value") for key, by in metrics.items()]
        names = [keys.join(self.key, name) for name in self.names]
        if self.metric is not None:
            return logged_entries(self.key, names, self.metric)
        return [entry_for(name, default, "") for name in names if name not in read]

    def readers(self, metrics: Metrics) -> list[Reader]:
        """The declared keys that this tap feeds."""
        layouts = layouts_of(metrics)
        found: dict[str, Reader] = {}
        layered = set(self.keys) if any(self.apart) else set()
        for name in self.names:
            source = keys.join(self.key, name)
            sources = [source]
            if source in layered:  # its own `By` reads it by a longer name than other keys do
                others = sources if any(source in each.readers for each in layouts) else []
                sources = [f"{source}/value", *others]
            for each in sources:
                for _, entry in readers_of(layouts, each):
                    shown = entry.key if keys.is_under(entry.key, self.key) else source
                    reader = Reader(entry, shown, {}, entry.key in layered)
                    found.setdefault(entry.key, reader).names[each] = name
        return list(found.values())

    def roles(self, operands: Sequence[object]) -> dict[str, Feed]:
        """Shows which operands are each name's value and masks, given a stand-in for each."""
        return self.rebuild(operands)

    def inputs(self, operands: Sequence[jax.Array], lanes: Lanes) -> dict[str, Any]:
        """The values by name, with the lanes as leading axes, masked to the lanes that ran."""
        if not (lanes.shape or lanes.masks):
            return self.rebuild(operands)
        leaves = self.rebuild(operands, lambda x: np.broadcast_to(x, lanes.shape + x.shape))
        # A mask or weight that was a scalar now has the lanes' axes alone.
        scalars = {id(x): Leading(x) for x in jax.tree.leaves(leaves) if x.ndim == len(lanes.shape)}
        masks = list(map(Leading, lanes.masks))

        def in_lanes(given: Feed) -> Any:
            aligned: Any = given.around(given.value, lambda _, array: scalars.get(id(array), array))
            return functools.reduce(Masked, masks, aligned)

        return {name: in_lanes(given) for name, given in leaves.items()}

    @property
    def _has_sources(self) -> bool:
        return has_sources(self.metric) and self.names != ("",)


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

    def batched(self, size: int, dims: Sequence[int | None]) -> Self:
        raise ValueError(
            f"{self.name} is under a vmap inside collect, where the whole batch shares one state. "
            f"Put the vmap around collect, so that each seed has its own, or call {self.name} "
            "after the vmap."
        )

    def under(self, prefix: str) -> Self:
        return self

    def without(self, is_dropped: Callable[[str], bool]) -> Self:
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


def is_selected(skip: Sequence[str], key: str) -> bool:
    """Whether a key is at or under one that fits any of the patterns."""
    return any(patterns.selects(key, pattern) for pattern in skip)


def several_keys(given: Any) -> tuple[str, ...]:
    """An argument that is one key or several, as a tuple."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(keys.as_key, given if is_several else (given,)))


def _inputs(key: str, tree: Any) -> dict[str, Feed]:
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


def _pruned(key: str, declaration: Any, is_dropped: Callable[[str], bool]) -> Any:
    if not isinstance(declaration, Mapping):
        return declaration
    full = {name: keys.join(key, keys.as_key(name)) for name in declaration}
    kept = (name for name in declaration if not is_dropped(full[name]))
    return {name: _pruned(full[name], declaration[name], is_dropped) for name in kept}


def _layered(
    key: str, metric: Metric | None, default: Metric, iterations: int, known: Entry | None
) -> By:
    if known is None:
        return By(_ITERATION, metric or default, iterations)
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
