"""Which devices of a `shard_map` inside `collect` count a tapped value.

Devices that hold copies of a value count it once, as it would count under plain `jit`.
`tracing/placements.py` finds out where values differ, and this file has the rule.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxmetrics.core.axes import varying_axes
from jaxmetrics.core.mean import Mean
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.values import Masked
from jaxmetrics.stats.by import unwrapped
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.last import Last
from jaxmetrics.stats.magnitude import Magnitude
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Max, Min
from jaxmetrics.taps.primitives import refuse
from jaxmetrics.taps.taps import Reader, Tap

Axes = frozenset[Hashable]

_UNCHANGED_BY_COPIES = Mean, Min, Max, Last, Ema, Magnitude


@dataclasses.dataclass(frozen=True)
class Spread:
    """How one array lies on the devices."""

    axes: Axes = frozenset()  # along which it differs
    has_input: bool = False  # whether it depends on an input of the `shard_map`

    @classmethod
    def of(cls, tree: object) -> "Spread":
        """That of all the arrays in a tree of spreads, and of constants from the host."""
        spreads = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Spread)]
        return cls(frozenset().union(*(x.axes for x in spreads)), any(x.has_input for x in spreads))


class Placement(NamedTuple):
    """How a tap's operands lie on the devices of the `shard_map`s around it.

    Attributes:
        axes: All the axes that those map.
        split: Those along which each device has a state of its own.
        varying: Those along which any value differs, and that have several devices.
        unchecked: Those under `check_vma=False` that have several devices.
    """

    axes: Axes = frozenset()
    split: Axes = frozenset()
    varying: Axes = frozenset()
    unchecked: Axes = frozenset()
    guards: tuple[Spread, ...] = ()
    values: tuple[Spread, ...] = ()

    def without_copies(
        self, tap: Tap, reader: Reader, inputs: Mapping[str, Feed]
    ) -> dict[str, Feed | Masked]:
        """The inputs of one key, masked on the devices that only repeat another."""
        if tap.is_gradient and (len(self.unchecked) > 1 or self.unchecked - self.varying):
            refuse(
                [reader.name],
                "in a shard_map with check_vma=False whose devices may hold copies of the value. "
                "JAX then gives each copy only a share of the gradient. Set check_vma=True, tap "
                "the gradient outside the shard_map, or pass grads=False to instrument.",
            )
        copies = set(tap.copies) - self.axes
        if self.axes and not reader.entry.recipe.replicated:
            roles = tap.roles(self.values)
            copies |= self.split - self._counted(reader, [roles[name] for name in inputs])
            if isinstance(unwrapped(reader.entry.metric), Ratio):
                self._require_alike(reader, [roles[name] for name in inputs])
        if not copies:
            return dict(inputs)
        is_first = jax.lax.axis_index(tuple(sorted(copies, key=str))) == 0
        return {name: Masked(each, is_first) for name, each in inputs.items()}

    def _counted(self, reader: Reader, spreads: Sequence[Feed]) -> Axes:
        """The axes along which every device counts."""
        value = Spread.of([each.value for each in spreads])
        masks = Spread.of([self.guards, [(x.masks, x.weights) for x in spreads]])
        if value.axes or value.has_input or (masks.axes and masks.has_input):
            return value.axes | masks.axes
        # A constant, such as `len(x)`, describes the device's own part of something.
        adds_up = not isinstance(unwrapped(reader.entry.metric), _UNCHANGED_BY_COPIES)
        if len(self.varying) > 1 and not masks.axes and adds_up:
            names = sorted(map(repr, self.varying))
            refuse(
                [reader.name],
                f"in a shard_map whose values vary along {' and '.join(names)}. It is a constant, "
                "so nothing shows along which of them to add it up. Say which devices count, as in "
                f"mask=jax.lax.axis_index({names[-1]}) == 0, or wrap its metric in Replicated to "
                "count it once.",
            )
        return self.varying

    def _require_alike(self, reader: Reader, sides: Sequence[Feed]) -> None:
        """A ratio's sides share their masks, so one cannot count on more devices than the other."""
        if len({self._counted(reader, [side]) for side in sides}) > 1:
            refuse(
                [reader.name],
                "in a shard_map, since one side of the Ratio differs between devices that hold "
                "copies of the other. Tap each device's own share of both, or the psum of both.",
            )


def tracked_axes(axes: Iterable[Hashable]) -> set[Hashable]:
    """The axes for which JAX knows what varies. It does not under `pmap` or `check_vma=False`."""
    found = set()
    # An axis index in the user's program would make its devices count as different.
    jax.make_jaxpr(lambda: found.update(varying_axes([jax.lax.axis_index(x) for x in axes])))()
    return found
