"""What `instrument` leaves in a jaxpr: taps of outputs, and marks that hold modules' parameters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.engine.feeds import Feed
from jaxmetrics.taps.taps import Tap

Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Padding:
    """The shape of an `instrument` call's mask, and whether any output has been found to fit it."""

    shape: Shape
    is_used: bool = False


@dataclasses.dataclass(frozen=True)
class Output:
    """Makes a tap's value from its operands: a module's output or gradient, and perhaps the mask.

    A module under `vmap` sees one example or token, while the mask may be for all of them. So the
    mask is placed only here, where the value has its lanes.

    Attributes:
        shape: Of the value with its lanes.
        lanes: How many of its axes are lanes.
        masks_lanes: How many lanes the mask has too, since they are of `vmap`s around `instrument`.
        hides_minus_infinity: Whether -inf is left out, as in masked attention logits.
    """

    shape: Shape
    padding: Padding | None
    hides_minus_infinity: bool
    lanes: int = 0
    masks_lanes: int = 0

    def __post_init__(self) -> None:
        if self.padding is not None and self._first_masked_axis() is not None:
            self.padding.is_used = True

    def __call__(self, operands: Sequence[jax.Array] | None, change: Any = None) -> dict[str, Feed]:
        if operands is None:
            return {}
        value = operands[0]
        masks = [value != -np.inf] if self.hides_minus_infinity else []
        first = self._first_masked_axis()
        if first is not None:
            mask = operands[1][(slice(None),) * self.masks_lanes + (0,) * self._other_lanes]
            mask = jnp.expand_dims(mask, range(self.masks_lanes, first))
            masks.append(jnp.expand_dims(mask, range(mask.ndim, value.ndim)))
        return {"": Feed("", value, tuple(masks))}

    @property
    def _other_lanes(self) -> int:
        return self.lanes - self.masks_lanes

    def _first_masked_axis(self) -> int | None:
        if self.padding is None:
            return None
        wanted, starts = self.padding.shape, range(self.masks_lanes, self.lanes + 1)
        return next((at for at in starts if self.shape[at : at + len(wanted)] == wanted), None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModuleTap(Tap):
    """The tap of an array that a module returned, or of its gradient.

    Attributes:
        model: The `key` of `instrument`.
        path: The module's.
    """

    model: str = ""
    path: str = ""

    def roles(self, operands: Sequence[object]) -> dict[str, Feed]:
        return {"": Feed("", operands[0], tuple(operands[1:]))}

    def batched(self, size: int, dims: Sequence[int | None]) -> Self:
        old = self.rebuild
        assert isinstance(old, Output)
        is_around_model = old.masks_lanes > 0 or any(dim is not None for dim in dims[1:])
        shape, masks_lanes = (size, *old.shape), old.masks_lanes + is_around_model
        output = dataclasses.replace(old, shape=shape, lanes=old.lanes + 1, masks_lanes=masks_lanes)
        return dataclasses.replace(self, rebuild=output)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Parameters(ModuleTap):
    """Logs nothing. Its operands are a module's parameters, so a scan can see if they vary."""

    def batched(self, size: int, dims: Sequence[int | None]) -> Self:
        return self

    def without(self, is_dropped: Callable[[str], bool]) -> None:
        return None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Start(Parameters):
    """Logs nothing. It shows where a call of an instrumented model begins."""
