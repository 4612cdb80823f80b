"""Cuts readings along their named leading axes into one draft for each record."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.exact import Array
from jaxmetrics.core.results import HostResults, Readings
from jaxmetrics.host.results import to_results
from jaxmetrics.reporting.request import Request, Run

Axes = tuple[str, ...]


@dataclasses.dataclass
class Draft:
    """A record before its prefix, rates and callbacks."""

    results: HostResults
    step: int
    run: Run
    in_history: bool = False  # one of several along a time axis
    is_newest: bool = True


def checked_axes(axes: str | Sequence[str], batch_shape: tuple[int, ...]) -> Axes:
    names = (axes,) if isinstance(axes, str) else tuple(axes)
    if not names and math.prod(batch_shape) == 1:
        return ("device",) * len(batch_shape)
    if len(names) != len(batch_shape) or not set(names) <= {"device", "seed", "time"}:
        raise ValueError(
            f"The state has the leading axes {batch_shape}, but got axes={axes!r}. Name each one: "
            "'device' (combined), 'seed' (one run each) or 'time' (one record each)."
        )
    return names


def steps_along(steps: Array, axes: Axes, batch_shape: tuple[int, ...]) -> Array:
    """Steps that broadcast against the axes that are left once devices are combined."""
    left = [(name, size) for name, size in zip(axes, batch_shape, strict=True) if name != "device"]
    times = tuple(size for name, size in left if name == "time")
    if steps.shape == tuple(size for _, size in left):
        return steps
    if steps.shape == batch_shape:
        return steps[tuple(0 if name == "device" else slice(None) for name in axes)]
    if steps.shape == times:
        return steps.reshape([size if name == "time" else 1 for name, size in left])
    raise ValueError(
        f"step has shape {steps.shape}, but the axes {axes} have sizes {batch_shape}. Pass a "
        f"Counter's key, or steps shaped {times}: one for each record of a run."
    )


def draft_of(readings: Any, index: Any, request: Request, step: Any, run: Run) -> Draft:
    """The draft at one index of fetched readings."""
    results = to_results(jax.tree.map(lambda array: array[index], readings))
    return Draft(results, int(results.values[request.step_key] if request.step_key else step), run)


def drafts_of(
    readings: list[Readings], axes: Axes, request: Request, steps: Array, run: Run
) -> list[Draft]:
    """A draft for each seed and time."""
    shape = readings[0].batch_shape
    is_seed = np.array([name == "seed" for name in axes if name != "device"], bool)
    sizes, steps = np.array(shape, int), np.broadcast_to(steps, shape)
    drafts = []
    for index in np.ndindex(shape):
        at = np.array(index, int)
        if is_seed.any():
            run = int(np.ravel_multi_index(tuple(at[is_seed]), tuple(sizes[is_seed])))
        draft = draft_of(readings, index, request, steps[index], run)
        draft.in_history = not is_seed.all()
        draft.is_newest = bool((at == sizes - 1)[~is_seed].all())
        drafts.append(draft)
    return drafts
