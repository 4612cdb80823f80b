"""`Metrics`, the immutable pytree that holds all metric state."""

import copy
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple

import jax
from flax import serialization, struct

from jaxmetrics.core import keys
from jaxmetrics.core.axes import gather
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.engine import derived, first_nonfinite, kernels, layout
from jaxmetrics.engine.archive import Archive, archived, check_float
from jaxmetrics.engine.derived import DerivedReadings, Formulas
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.layout import Entry, Layout
from jaxmetrics.engine.packing import Arrays
from jaxmetrics.engine.readings import Readings
from jaxmetrics.engine.routing import route
from jaxmetrics.engine.values import flatten_inputs
from jaxmetrics.results.kinds import nest_sorted


class _Keys(NamedTuple):
    """A state's keys as static data, which JAX shows when two states' structures differ."""

    layouts: tuple[Layout, ...]
    formulas: Formulas

    @classmethod
    def of(cls, groups: dict[str, Group], formulas: Formulas) -> "_Keys":
        return cls(tuple(groups[name].layout for name in sorted(groups)), formulas)

    def __repr__(self) -> str:
        names = sorted([*(key for each in self.layouts for key in each.rows), *dict(self.formulas)])
        return f"<the keys {names}; declare() new keys ahead of scan, while_loop and cond>"


@struct.dataclass(init=False, repr=False, eq=False)
class Metrics:
    """The state of a tree of metrics. Every method is pure and works under `jit`.

    >>> metrics = jm.Metrics({"loss": jm.Mean(), "steps": jm.Counter()})
    >>> metrics = metrics.update({"loss": jnp.array([1.0, 2.0]), "steps": 2})
    >>> jm.summarize(metrics)
    {'loss': 1.5, 'steps': 2}

    Args:
        declaration: Any pytree of metrics, whose paths become the keys.
    """

    _groups: dict[str, Group]
    _keys: _Keys = struct.field(pytree_node=False)

    def __init__(
        self,
        declaration: Any = None,
        *,
        _groups: dict[str, Group] | None = None,
        _keys: _Keys | None = None,
    ) -> None:
        if _groups is None:  # JAX rebuilds a pytree by passing its fields
            entries, formulas = _declared(declaration)
            _groups = {each.name: Group.empty(each) for each in layout.arrange((), entries)}
            _keys = _Keys.of(_groups, derived.joined((), formulas, (x.key for x in entries)))
        vars(self).update(_groups=_groups, _keys=_keys or _Keys.of(_groups, ()))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the declaration and a checkpoint, so that the engine is free to change."""
        entries = (x for x in entries_of(self).values() if not x.key.startswith("_"))
        return {
            "keys": [(entry.key, entry.metric, entry.sources) for entry in entries],
            "derived": formulas_of(self),
            "checkpoint": archived(groups_of(self)),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "checkpoint" not in stored:
            stored = _migrated(stored)
        archive = Archive.of(stored["checkpoint"], "The pickled state")
        entries = [Entry(*each) for each in stored["keys"]]
        if first_nonfinite.PLACE in archive.keys:
            entries += first_nonfinite.entries()
        groups = map(archive.restored, layout.arrange((), entries))
        vars(self).update(vars(from_groups(groups, stored["derived"])))

    def __copy__(self) -> "Metrics":
        return self  # `copy` would otherwise pickle it, which tracers and shardings do not survive

    def __deepcopy__(self, memo: dict[int, Any]) -> "Metrics":
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `split`, `vmap` or `scan` added."""
        return next(iter(self._groups.values())).batch_shape

    def update(self, values: Any, *, mask: Any = None) -> "Metrics":
        """One tick for the keys in `values`, whose every element is one observation.

        >>> metrics = jm.Metrics({"loss": jm.Mean()})
        >>> metrics = metrics.update({"loss": jnp.array([1.0, 9.0])}, mask=jnp.array([1, 0]))
        >>> jm.summarize(metrics)
        {'loss': 1.0}

        Args:
            values: Any pytree, whose paths are declared keys or sources. A *tick* is one call that
                feeds a key: the unit of time in which an `Ema` decays and a `Window` is ordered.
            mask: Non-zero where values count. It is a scalar, has the observations' rank, or has
                the rank before the metric's `shape`.
        """
        # The way from here to a sum is laid out in `engine/__init__.py`.
        return self._updated(flatten_inputs(values, mask), over_time=False)

    def extend(self, values: Any, *, mask: Any = None) -> "Metrics":
        """One tick for each position along the values' leading time axis.

        >>> jm.summarize(jm.Metrics({"x": jm.Ema(0.5)}).extend({"x": jnp.array([8.0, 4.0, 0.0])}))
        {'x': 3.0}
        """
        return self._updated(flatten_inputs(values, mask), over_time=True)

    def log(
        self, key: keys.Key, value: Any, metric: Metric | None = None, *, mask: Any = None
    ) -> "Metrics":
        """An `update` that declares new keys, as `metric` or else `Mean()`.

        A new key changes the pytree's structure. `value` may be a tree. A metric with sources is
        declared once, at `key`, and then `value` is a dict of its sources.

        >>> metrics = jm.Metrics().log("loss", 2.0).log("loss", 4.0).log("best", 7.0, jm.Max())
        >>> jm.summarize(metrics)
        {'best': 7.0, 'loss': 3.0}
        """
        inputs = flatten_inputs(value, mask, keys.as_key(key))
        if metric is None:
            layouts = layouts_of(self)
            new = [name for name in inputs if not any(name in each.readers for each in layouts)]
            entries = [layout.entry_for(name, Mean(), "") for name in new]
        else:
            entries = logged_entries(keys.as_key(key), inputs, metric)
        state = with_entries(self, entries)
        return state._updated(inputs, over_time=False)

    def declare(self, more: Any) -> "Metrics":
        """Adds empty keys, from a declaration or from another `Metrics`, even an abstract one.

        >>> jm.summarize(jm.Metrics().declare({"steps": jm.Counter()}))
        {'steps': 0}
        """
        return with_entries(self, *_declared(more))

    def reset(self, *, lifetime: bool = False) -> "Metrics":
        """Clears interval metrics and all non-finite counts; lifetime metrics too if asked.

        >>> jm.summarize(jm.Metrics().log("a", 1, jm.Sum()).log("b", 1, jm.Counter()).reset())
        {'a': 0.0, 'b': 1}
        """
        return self._mapped(lambda group: kernels.reset(group.recipe, lifetime, group.arrays))

    def merge(self, other: "Metrics") -> "Metrics":
        """Joins two states that ran side by side. The keys are the union of theirs.

        >>> jm.summarize(jm.Metrics().log("x", 1.0).merge(jm.Metrics().log("x", 3.0)))
        {'x': 2.0}
        """
        if not isinstance(other, Metrics):
            raise TypeError(f"merge expects Metrics, but got {other!r:.80}. Use update for values.")
        if other.batch_shape != self.batch_shape and not (self._is_plain and other._is_plain):
            raise ValueError(
                f"Cannot merge states with leading axes {self.batch_shape} and "
                f"{other.batch_shape}. Call combine() or split() on one of them first."
            )

        def merge_groups(ours: Group, theirs: Group) -> Group:
            arrays = theirs.reshaped(ours.batch_shape).arrays
            return Group(kernels.merge(ours.recipe, ours.arrays, arrays), ours.layout)

        both = self.declare(other), other.declare(self)
        return jax.tree.map(merge_groups, *both, is_leaf=lambda node: isinstance(node, Group))

    def split(self, n: int) -> "Metrics":
        """Adds a leading axis for `n` devices. What was already logged still counts once.

        >>> jm.summarize(jm.Metrics().log("n", 5, jm.Counter()).split(2))["n"].tolist()
        [5, 0]
        """
        if operator.index(n) < 1:
            raise ValueError(f"Cannot split into {n} parts. Pass the number of devices.")
        return self._mapped(lambda group: kernels.split(group.recipe, int(n), group.arrays))

    def combine(self, axis: int = 0) -> "Metrics":
        """Merges one of the leading axes away.

        >>> seeds = jax.vmap(lambda x: jm.Metrics().log("x", x))(jnp.array([1.0, 3.0]))
        >>> jm.summarize(seeds.combine())
        {'x': 2.0}
        """
        rank = len(self.batch_shape)
        if not -rank <= axis < rank:
            raise ValueError(
                f"Cannot combine axis {axis} of a state with leading axes {self.batch_shape}. "
                "Pass an axis that split, vmap or scan added; inside pmap, use compute(axis_name)."
            )
        return self._mapped(lambda group: kernels.combine(group.recipe, axis % rank, group.arrays))

    def compute(self, axis_name: Hashable | None = None) -> dict[str, Any]:
        """The results as a nested dict of arrays, with counts as rounded floats.

        With `axis_name`, a split state is first merged over that `pmap`, `shard_map` or `vmap`
        axis, or over a tuple of them.

        >>> float(jax.jit(lambda x: jm.Metrics().log("x", x).compute()["x"])(jnp.arange(5)))
        2.0
        """
        readings = read(merged_over(self, axis_name))
        return nest_sorted({key: x for each in readings for key, x in each.on_device().items()})

    def __repr__(self) -> str:
        declared = {key: x.metric for key, x in entries_of(self).items()} | dict(formulas_of(self))
        lines = [f"    {key!r}: {declared[key]!r},\n" for key in sorted(declared)]
        axes = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        return "Metrics({" + "\n" * bool(lines) + "".join(lines) + "}" + axes + ")"

    @property
    def _is_plain(self) -> bool:
        return math.prod(self.batch_shape) == 1

    def _mapped(self, change: Callable[[Group], Arrays]) -> "Metrics":
        groups = {name: Group(change(each), each.layout) for name, each in self._groups.items()}
        return Metrics(_groups=groups, _keys=self._keys)

    def _updated(self, inputs: dict[str, Feed], over_time: bool) -> "Metrics":
        require_plain(self, inputs)
        groups = []
        for name, feeds in route(layouts_of(self), inputs, over_time).items():
            groups.append(self._groups[name].updated(feeds, over_time))
        return with_groups(self, groups)


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Today's pickle of a state whose own fields were pickled, as they were up to version 0.1.0."""
    old = list(fields["_groups"].values())
    check_float("The pickled state", old[0].recipe.dtype.name)
    entries = [[Entry(x.key, x.metric, x.sources) for x in each.layout.entries] for each in old]
    layouts = [layout.arrange((), each)[0] for each in entries]
    groups = (Group(group.arrays, each) for group, each in zip(old, layouts, strict=True))
    formulas = fields["_keys"].formulas if "_keys" in fields else ()
    return from_groups(groups, formulas).__getstate__()


def from_groups(groups: Iterable[Group], formulas: Formulas = ()) -> Metrics:
    named = {group.layout.name: group for group in groups}
    return Metrics(_groups=named, _keys=_Keys.of(named, formulas))


def with_groups(metrics: Metrics, groups: Iterable[Group]) -> Metrics:
    """The state with new arrays for some of its groups."""
    new = {group.layout.name: group for group in groups}
    return Metrics(_groups=metrics._groups | new, _keys=metrics._keys)


def require_plain(metrics: Metrics, fed: Iterable[str]) -> None:
    """Raises for a state that cannot be fed."""
    if not metrics._is_plain:
        raise ValueError(
            f"Cannot feed {', '.join(map(repr, list(fed)[:3]))} to a state with leading axes "
            f"{metrics.batch_shape}. Update it inside pmap, vmap or shard_map, or call combine() "
            "first."
        )


def formulas_of(metrics: Metrics) -> Formulas:
    """The derived keys, which are not among the entries."""
    return metrics._keys.formulas


def groups_of(metrics: Metrics) -> list[Group]:
    if not isinstance(metrics, Metrics):
        raise TypeError(f"Got a {type(metrics).__name__}. Pass the Metrics state itself.")
    return list(metrics._groups.values())


def layouts_of(metrics: Metrics) -> list[Layout]:
    return [group.layout for group in groups_of(metrics)]


def entries_of(metrics: Metrics) -> dict[str, Entry]:
    """Every declared key, in alphabetical order."""
    entries = [entry for each in layouts_of(metrics) for entry in each.entries]
    return {entry.key: entry for entry in sorted(entries, key=lambda entry: entry.key)}


def merged_over(metrics: Metrics, axis_name: Hashable | None) -> Metrics:
    """The state of all devices on a named axis, without leading axes if they all have size 1."""
    if metrics._is_plain:
        metrics = from_groups((x.reshaped(()) for x in groups_of(metrics)), formulas_of(metrics))
    return metrics if axis_name is None else gather(metrics, axis_name).combine()


def read(metrics: Metrics) -> list[Any]:
    """Each group's `Readings`, then `DerivedReadings` if there are such keys."""
    groups = (
        group for group in groups_of(metrics) if first_nonfinite.CALLS not in group.layout.rows
    )
    readings = list(map(_readings, groups))
    if not (formulas := formulas_of(metrics)):
        return readings
    results = {key: x for each in readings for key, x in each.on_device().items()}
    return [*readings, DerivedReadings.of(formulas, results, len(metrics.batch_shape))]


def _readings(group: Group) -> Readings | first_nonfinite.PlaceReadings:
    reading = kernels.read(group.recipe, group.arrays)
    if first_nonfinite.PLACE in group.layout.rows:
        return first_nonfinite.PlaceReadings(reading.results)
    return Readings(reading, group.layout)


def locating(metrics: Metrics) -> Metrics:
    """The state with the keys that `collect(locate=True)` feeds."""
    return with_entries(metrics, first_nonfinite.entries())


def logged_entries(key: str, names: Collection[str], metric: Metric) -> list[Entry]:
    """What `log` declares for the values of these full names, which were given under `key`."""
    entries = [layout.entry_for(name, metric, "") for name in names]
    # A metric whose sources are the full names of what was given reads just those.
    if all(entry.sources == (entry.key,) or {*entry.sources} == {*names} for entry in entries):
        return entries
    return [layout.entry_for(key, metric, parent=key, own=keys.join(key, "value"))]


def with_entries(metrics: Metrics, entries: list[Entry], formulas: Formulas = ()) -> Metrics:
    """The state with these keys, of which the new ones are empty."""
    old = {group.recipe: group for group in groups_of(metrics)}
    entries = [x for x in entries if not any(x in group.layout for group in old.values())]
    if not (entries or formulas):
        return metrics
    neighbour, layouts = next(iter(old.values())), layout.arrange(layouts_of(metrics), entries)
    if formulas or formulas_of(metrics):
        names = (key for each in layouts for key in each.rows)
        formulas = derived.joined(formulas_of(metrics), formulas, names)
    groups = (
        old[each.recipe].arranged(each) if each.recipe in old else Group.empty(each, neighbour)
        for each in layouts
    )
    return from_groups(groups, formulas)


def _declared(declaration: Any) -> tuple[list[Entry], Formulas]:
    if isinstance(declaration, Metrics):
        return list(entries_of(declaration).values()), formulas_of(declaration)
    return layout.parse(declaration)


def _to_state_dict(metrics: Metrics) -> dict[str, Arrays]:
    return {group.layout.name: dict(group.arrays) for group in groups_of(metrics)}


def _from_state_dict(target: Metrics, stored: dict[str, Arrays]) -> Metrics:
    """Flax's own restore would ignore stored groups that the target lacks."""
    if stored.keys() != {each.name for each in layouts_of(target)}:
        changed = [each for each in layouts_of(target) if each.name not in stored]
        culprits = [key for each in changed for key in each.rows]
        raise ValueError(
            "These metrics were saved with another declaration"
            + (f", which differs in or beside the keys {culprits[:8]}" if culprits else "")
            + ". Restore into the declaration that was saved, then declare() new keys; or use "
            "jaxmetrics.save and load, which match by key."
        )
    groups = (Group(dict(stored[each.name]), each) for each in layouts_of(target))
    return from_groups(groups, formulas_of(target))


serialization.register_serialization_state(Metrics, _to_state_dict, _from_state_dict, override=True)
