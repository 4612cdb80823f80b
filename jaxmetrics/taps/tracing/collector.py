"""The visitor that measures each tap's values, and merges what it found into the state.

A tap leaves a partial result (see `engine/partials.py`). An *open* equation, such as a call, a
short `scan` or a `shard_map`, returns the partial results of its body, so that they are merged once
after it. Any other is *closed*: the state is brought up to date before it, and at the end of its
body. So a long loop takes bounded memory, and `stream_taps` sees every earlier tap.

Keys whose ticks have an order are updated at once, wherever they are. They leave only a flag for
`locate`, which finds the first non-finite value among the partial results as they are merged.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import JaxprEqn

from jaxmetrics.core.exact import Count, select
from jaxmetrics.engine import blocks, first_nonfinite, partials, subsets
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.first_nonfinite import Loop, Place
from jaxmetrics.engine.group import MOST_STACKED
from jaxmetrics.engine.metrics import Metrics, entries_of, groups_of
from jaxmetrics.engine.partials import Partial, Tick
from jaxmetrics.engine.recipe import Recipe
from jaxmetrics.taps import meshes
from jaxmetrics.taps.taps import Lanes, Reader, StateCall, Tap
from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.interpreter import Results, Visitor
from jaxmetrics.taps.tracing.search import Site

_OPEN = {"jit", "closed_call", "core_call", "call", "remat2", "scan", "shard_map"}
_MOST_STACKED_TICKS, _MOST_STACKED_BYTES = 256, 2**26  # of one tap, and of all in an equation
# Elements of a value that is cheaper to copy than to give kernels of its own, and of all such.
_SMALL_VALUE, _MOST_WAITING = 2**16, 2**21
_WHILE_LENGTH = 1024  # iterations, within which devices that leave a loop early keep one clock


@struct.dataclass
class Left:
    """The partial results of a stretch of the program, and how many taps ran in it."""

    partials: tuple[Partial, ...] = ()
    taps: int = struct.field(pytree_node=False, default=0)

    def then(self, later: "Left") -> "Left":
        def delayed(place: Place) -> Place:
            return place._replace(start=self.taps + place.start)

        shifted = (each.moved(delayed) for each in later.partials)
        return Left((*self.partials, *shifted), self.taps + later.taps)

    def stacked_by_scan(self, length: int, first: int) -> "Left":
        def in_loop(place: Place) -> Place:
            return place._replace(loops=(Loop(self.taps, first), *place.loops))

        return Left(tuple(each.moved(in_loop, True) for each in self.partials), self.taps * length)

    def stacked_by_devices(self) -> "Left":
        stacked = (dataclasses.replace(x, axes=(False, *x.axes)) for x in self.partials)
        return Left(tuple(stacked), self.taps)


class _Scan(NamedTuple):
    """A scan around the current place."""

    depth: int  # its position in `Collector.loop`
    length: int
    is_open: bool


class _Waiting(NamedTuple):
    """A value to measure. A small one waits for others like it, to share their kernels."""

    tick: Tick
    feed: Feed
    recipe: Recipe | None  # None if the key is updated at once
    apart: tuple[bool, ...]


@struct.dataclass
class Collector(Visitor):
    """The state on its way through the program.

    Attributes:
        call: With `locate`, the number of earlier calls. Otherwise None, as is `clock`.
        clock: The number of taps before those in `left`. It includes the taps of branches that
            were not taken, so that it is the same on all devices at one place in the program.
        loop: The index of each loop around this place, outermost first.
        left: What is not yet in `metrics`.
        scans: Those around this place, innermost first.
        is_open: Whether the equation around this place is.
    """

    metrics: Metrics
    call: Count | None = None
    clock: jax.Array | None = None
    loop: tuple[jax.Array, ...] = ()
    left: Left = Left()
    waiting: tuple[_Waiting, ...] = struct.field(pytree_node=False, default=())
    scans: tuple[_Scan, ...] = struct.field(pytree_node=False, default=())
    is_open: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def locating(cls, metrics: Metrics) -> Self:
        """The collector at the start of a call with `locate`, which it has counted."""
        (calls,) = groups_of(subsets.only(metrics, [first_nonfinite.CALLS]))
        call = calls.recipe.unpack(jax.tree.map(lambda array: array[0], calls.arrays)).state
        return cls(metrics.update({first_nonfinite.CALLS: 1}), call, jnp.uint32(0))

    def replace_with(self, **changed: object) -> Self:
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def keys_fed_by(self, taps: Iterable[Tap | StateCall]) -> set[str]:
        fed = set() if self.call is None else {first_nonfinite.PLACE}
        for tap in taps:
            if isinstance(tap, StateCall):
                return set(entries_of(self.metrics))
            fed.update(reader.entry.key for reader in tap.readers(self.metrics))
        return fed

    def enters(self, equation: JaxprEqn) -> bool:
        return search.logs(equation)

    def visit(self, equation: JaxprEqn, operands: list[jax.Array]) -> Results:
        tap, count = equation.params["tap"], equation.params["guards"]
        masks = [guard for guard in operands[:count] if jax.typeof(guard).ndim]
        flags = [guard for guard in operands[:count] if not jax.typeof(guard).ndim]
        values = [jnp.asarray(value) for value in operands[count:]]
        if isinstance(tap, StateCall):
            current = self._merged()
            return [], current.replace_with(metrics=tap.apply(current.metrics, values, flags))
        placement = equation.params.get("placement", meshes.Placement())
        if not (flags and equation.params["idles"]):
            return [], self._tapped(tap, values, Lanes(equation.params["lanes"], masks), placement)
        # A mask hides an idle tap's values, but it must not count as a tick either.
        runs, old = jnp.stack(flags).all(), self._measured()
        lanes = Lanes(equation.params["lanes"], [*masks, runs])
        new = old._tapped(tap, values, lanes, placement)._measured()
        return [], new.replace_with(metrics=select(runs, new.metrics, old.metrics))

    def through(self, equation: JaxprEqn, rule: Callable[[Self], Results]) -> Results:
        sites = [site for site in search.sites_of(equation) if search.logs(site.equation)]
        is_open = self._can_stay_open(sites)
        outer = self._measured() if is_open else self._merged()
        scans = outer.scans
        if equation.primitive.name == "scan":
            scans = _Scan(len(outer.loop), equation.params["length"], is_open), *scans
        results, inner = rule(outer.replace_with(left=Left(), scans=scans, is_open=is_open))
        clock = outer.clock
        if clock is not None and not is_open:
            taps = np.uint32(sum(map(_repeats, sites)) % 2**32)
            clock = jnp.maximum(inner.clock, clock + taps)
        left = outer.left.then(inner.left)
        return results, outer.replace_with(metrics=inner.metrics, clock=clock, left=left)

    def settled(self) -> Self:
        return self._measured() if self.is_open else self._merged()

    def in_loop(self, first: int) -> Self:
        return self.replace_with(loop=(*self.loop, jnp.int32(first)))

    def stepped(self, by: int) -> tuple[Self, Left]:
        return self.replace_with(loop=(*self.loop[:-1], self.loop[-1] + by), left=Left()), self.left

    def after_scan(self, stacked: Left, length: int, first: int) -> Self:
        return self.replace_with(left=stacked.stacked_by_scan(length, first))

    def _can_stay_open(self, sites: Sequence[Site]) -> bool:
        size = 0
        for site in sites:
            is_plain = all(each.primitive.name in _OPEN for each in site.around)
            if isinstance(site.tap, StateCall) or not is_plain:
                return False
            if not 0 < _repeats(site) <= _MOST_STACKED_TICKS:
                return False
            recipes = (reader.unlayered.recipe for reader in site.tap.readers(self.metrics))
            elements = max(map(math.prod, map(jaxprs.shape_of, site.equation.invars)), default=1)
            types: list[Any] = [atom.aval for atom in site.equation.invars]
            count = max(map(blocks.most_blocks, types), default=1)
            sizes = (partials.waiting_bytes(recipe, elements, count) for recipe in recipes)
            size += _repeats(site) * sum(sizes)
        return size <= _MOST_STACKED_BYTES

    def _tapped(
        self, tap: Tap, values: Sequence[jax.Array], lanes: Lanes, placement: meshes.Placement
    ) -> Self:
        layers = [scan for scan, flag in zip(self.scans, tap.apart, strict=False) if flag]
        layer: jax.Array | int = 0
        for scan in reversed(layers):
            layer = layer * scan.length + self.loop[scan.depth]
        inputs = tap.inputs(values, lanes)
        count = max((blocks.most_blocks(jax.typeof(value)) for value in values), default=1)

        def waiting(reader: Reader) -> _Waiting:
            tick = Tick(reader.entry.key, Place(reader.name, self.left.taps))
            own = {name: inputs[name] for name in reader.names.values()}
            own = placement.without_copies(tap, reader, own)
            if not reader.is_layered or all(scan.is_open for scan in layers):
                entry, apart = reader.unlayered, tap.apart if reader.is_layered else ()
                feed = reader.feed(entry, own, layer)
                size = partials.waiting_bytes(entry.recipe, feed.size, count)
                recipe = entry.recipe if size else None
                if recipe or not reader.is_layered:
                    return _Waiting(tick, feed, recipe, apart)
            return _Waiting(tick, reader.feed(reader.entry, own, layer), None, ())

        new = [waiting(reader) for reader in tap.readers(self.metrics)]
        in_order = {each.tick.key for each in new if each.recipe is None}
        is_repeat = any(each.tick.key in in_order for each in self.waiting)
        is_full = sum(each.feed.size for each in self.waiting) >= _MOST_WAITING
        old = self._measured() if is_repeat or is_full else self
        later = tuple(each for each in new if _can_wait(each.feed))
        now = tuple(each for each in new if not _can_wait(each.feed))
        done = old.replace_with(waiting=now)._measured()
        return done.replace_with(waiting=old.waiting + later, left=done.left.then(Left(taps=1)))

    def _measured(self) -> Self:
        """The collector with no value waiting."""
        alike: dict[tuple, dict[Tick, Feed]] = collections.defaultdict(dict)
        for tick, feed, recipe, apart in self.waiting:
            kind = feed.signature if feed.size <= _SMALL_VALUE else tick
            alike[(recipe, apart, kind) if recipe else (None, (), None)][tick] = feed
        metrics, found = self.metrics, list(self.left.partials)
        for (recipe, apart, _), feeds in alike.items():
            if recipe is None:
                metrics, flags = partials.updated(metrics, feeds)
                found += flags
            else:
                found.append(partials.measured(recipe, feeds, apart))
        left = Left(tuple(found), self.left.taps)
        return self.replace_with(metrics=metrics, left=left, waiting=())

    def _merged(self) -> Self:
        """The collector with nothing left."""
        counts = collections.Counter(each.tick.key for each in self.waiting)

        def at_once(each: _Waiting) -> _Waiting:
            """A tiny value that is its key's only one goes into the state sooner with no detour."""
            is_direct = counts[each.tick.key] == 1 and each.feed.size <= MOST_STACKED
            return each._replace(recipe=None) if is_direct else each

        last = self.replace_with(waiting=tuple(map(at_once, self.waiting)))._measured()
        if not last.left.partials:
            return last.replace_with(left=Left())
        found = partials.joined(last.left.partials)
        metrics, clock = partials.merged(last.metrics, found), last.clock
        if last.call is not None and clock is not None:
            taps = [[tick.place for tick in each.ticks] for each in found]
            earliest = blocks.on_auto_axes(
                functools.partial(first_nonfinite.earliest, taps), jax.P()
            )
            place = earliest([each.saw_nonfinite() for each in found], last.call, clock, last.loop)
            metrics = metrics.update({first_nonfinite.PLACE: place})
            clock += np.uint32(last.left.taps)
        return last.replace_with(metrics=metrics, clock=clock, left=Left())


def _can_wait(feed: Feed) -> bool:
    """Outside `jit`, an array that waited might be donated meanwhile."""
    arrays = (leaf for leaf in jax.tree.leaves(feed) if isinstance(leaf, jax.Array))
    return feed.size <= _SMALL_VALUE and all(isinstance(x, jax.core.Tracer) for x in arrays)


def _repeats(site: Site) -> int:
    """How often the loops around a tap run it."""
    loops = (each for each in site.around if each.primitive.name in ("scan", "while"))
    return math.prod(each.params.get("length", _WHILE_LENGTH) for each in loops)
