"""The visitor that replaces each tap with an update of the state, and does the work of `locate`.

To locate a non-finite value, it compares the keys' non-finite counts before and after their taps.
That is exactly what `_nonfinite` reports, and costs no second pass over the values. It compares
once for a whole run of taps, because `Metrics` joins consecutive updates into one kernel only as
long as nothing reads the states between them.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import JaxprEqn

from jaxmetrics.core.exact import Count, select
from jaxmetrics.engine import first_nonfinite, subsets
from jaxmetrics.engine.metrics import Metrics, entries_of, groups_of
from jaxmetrics.taps.taps import Lanes, StateCall, Tap
from jaxmetrics.taps.tracing import search
from jaxmetrics.taps.tracing.interpreter import Visitor


@struct.dataclass
class Collector(Visitor):
    """The state on its way through the program.

    Attributes:
        loop: The index of each loop around this point, outermost first. None if no one needs them.
        call: With `locate`, the number of earlier calls. Otherwise None, as is `taps_run`.
        taps_run: The taps that have run in this call, except the unchecked ones.
        before: The state ahead of the unchecked taps.
        unchecked: The `Tap.readers` of each tap that `locate` has still to look at.
        copies: The axes of enclosing `shard_map`s along which only one device counts.
    """

    metrics: Metrics
    loop: tuple[jax.Array, ...] | None = None
    call: Count | None = None
    taps_run: jax.Array | None = None
    before: Metrics | None = None
    unchecked: tuple[dict[str, str], ...] = struct.field(pytree_node=False, default=())
    copies: frozenset[Hashable] = struct.field(pytree_node=False, default=frozenset())

    @classmethod
    def locating(cls, metrics: Metrics) -> Self:
        """The collector at the start of a call with `locate`, which it has counted."""
        (calls,) = groups_of(subsets.only(metrics, [first_nonfinite.CALLS]))
        call = jax.tree.map(lambda array: array[0], subsets.unpacked(calls).state)
        return cls(metrics.update({first_nonfinite.CALLS: 1}), (), call, jnp.uint32(0))

    def holding(self, metrics: Metrics, **changed: Any) -> Self:
        return dataclasses.replace(self, metrics=metrics, **changed)

    def keys_fed_by(self, taps: Iterable[Tap | StateCall]) -> set[str]:
        fed = set() if self.call is None else {first_nonfinite.PLACE}
        for tap in taps:
            fed.update(tap.readers(self.metrics) if type(tap) is Tap else entries_of(self.metrics))
        return fed

    def enters(self, equation: JaxprEqn) -> bool:
        return search.logs(equation)

    def visit(self, equation: JaxprEqn, operands: list[Any]) -> tuple[list[Any], Self]:
        tap, count = equation.params["tap"], equation.params["guards"]
        masks = [guard for guard in operands[:count] if jax.typeof(guard).ndim]
        flags = [guard for guard in operands[:count] if not jax.typeof(guard).ndim]
        values = [jnp.asarray(value) for value in operands[count:]]
        if isinstance(tap, StateCall):
            return [], self.settled()._called(tap, values, flags)
        if copies := tuple(axis for axis in tap.copies if axis not in self.copies):
            masks.append(jax.lax.axis_index(copies) == 0)
        lanes = Lanes(equation.params["lanes"], masks)
        if flags and equation.params["idles"]:
            old = self.settled()
            new = old._tapped(tap, values, lanes).settled()
            return [], select(jnp.stack(flags).all(), new, old)
        return [], self._tapped(tap, values, lanes)

    def settled(self) -> Self:
        if self.before is None:
            return self
        assert self.call is not None and self.taps_run is not None and self.loop is not None
        order, names, keys = zip(
            *sorted(
                (number, name, key)
                for number, readers in enumerate(self.unchecked)
                for key, name in readers.items()
            ),
            strict=True,
        )
        saw = _saw_nonfinite(self.before, self.metrics, keys)
        first, words = saw.argmax(), jnp.asarray(np.stack([*map(first_nonfinite.key_words, names)]))
        taps_ahead = self.taps_run + jnp.array(order, jnp.uint32)[first]
        place = first_nonfinite.encoded(saw.any(), self.call, taps_ahead, self.loop, words[first])
        return self.holding(
            self.metrics.update({first_nonfinite.PLACE: place}),
            taps_run=self.taps_run + len(self.unchecked),
            before=None,
            unchecked=(),
        )

    def in_loop(self, first: int) -> Self:
        return self._with_loop(lambda loop: (*loop, jnp.int32(first)))

    def stepped(self, by: int) -> Self:
        return self._with_loop(lambda loop: (*loop[:-1], loop[-1] + by))

    def out_of_loop(self) -> Self:
        return self._with_loop(lambda loop: loop[:-1])

    def _with_loop(self, change: Any) -> Self:
        return self if self.loop is None else dataclasses.replace(self, loop=change(self.loop))

    def _called(self, call: StateCall, values: Sequence[Any], flags: Sequence[Any]) -> Self:
        return self.holding(call.apply(self.metrics, values, flags))

    def _tapped(self, tap: Tap, values: Sequence[Any], lanes: Lanes) -> Self:
        readers = {} if self.call is None else tap.readers(self.metrics)
        # A key's count must change only once between two comparisons, to show which tap did it.
        is_repeat = any(readers.keys() & earlier.keys() for earlier in self.unchecked)
        old = self.settled() if is_repeat else self
        metrics = tap.apply(old.metrics, values, lanes, old.loop[-1] if old.loop else None)
        if not readers:
            return old.holding(metrics)
        before = old.metrics if old.before is None else old.before
        return old.holding(metrics, before=before, unchecked=(*old.unchecked, readers))


def _saw_nonfinite(before: Metrics, after: Metrics, keys: Sequence[str]) -> jax.Array:
    """For each of these keys, whether its non-finite count differs between two states."""
    wanted, old = set(keys), {group.layout.name: group for group in groups_of(before)}
    rows: list[str] = []
    changes = []
    for group in groups_of(after):
        if not wanted.isdisjoint(group.layout.rows):
            a, b = (subsets.unpacked(x).nonfinite for x in (old[group.layout.name], group))
            differs = (a.low != b.low) | (a.high != b.high)
            changes.append(differs.reshape(group.layout.size, -1).any(axis=1))
            rows += group.layout.rows
    position = {key: at for at, key in enumerate(rows)}
    return jnp.concatenate(changes)[np.array([position[key] for key in keys])]
