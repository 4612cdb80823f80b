"""Runs a metric that has no NumPy form, such as `Quantiles`, on values logged from the host.

One call into JAX for each value would be slow, and each new shape would compile again. So buffered
values are stacked into blocks, which are padded to one of a few shapes, with a mask.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.exact import Array
from jaxmetrics.core.metric import Metric
from jaxmetrics.engine import layout
from jaxmetrics.engine.checks import checked_feed
from jaxmetrics.engine.feeds import Feed, Form, prepared, unmasked, with_observed
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.metrics import from_groups
from jaxmetrics.loggers.device import States, device_state, take
from jaxmetrics.loggers.reducers import Part
from jaxmetrics.loggers.values import MOST_ELEMENTS, SCALARS, as_input, copied, wanted, weights_of

_MOST_TICKS = 1024


class _Transformed(layout.Entry):
    """A key whose values have been through its transform already."""

    transform = None


class Blocks(States):
    """For the metrics that have no form on the host. They work in JAX's default float."""

    def __init__(self, key: str, metric: Metric) -> None:
        self._entry = _Transformed(key, metric, (key,))
        layout.arrange((), [self._entry])  # refuses a state that is invalid or too large
        super().__init__(key, device_state(self._entry.recipe))
        sources = self.recipe.protocol.sources  # errors tell several apart by their roles
        self._names = [f"{key} ({x})" if x else key for x in sources] if sources[1:] else [key]
        self._passed: set[Any] = set()
        self.is_snapshot = True  # a fold goes on from the held state

    def capture(self, *values: Any) -> Feed | float:
        """A prepared tick, or a plain number if one of its kind has passed the checks."""
        is_one = len(values) == 1 and not isinstance(values[0], bool | np.bool_)
        kind: Any = SCALARS.get(type(values[0])) if is_one else None
        if kind in self._passed and (kind is float or abs(int(values[0])) < 2**31):
            return kind(values[0])
        inputs = [as_input(*each) for each in zip(self._names, values, strict=True)]
        feed = prepared(self.recipe.metric, False, checked_feed(self._entry, inputs, False))
        if kind is not None:
            self._passed.add(kind)
        return jax.tree.map(functools.partial(copied, self.key), feed)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, Any]:
        group = Group.empty(self.layout) if held is None else Group(held, self.layout)
        for block in self._blocks(buffered):
            group = group.updated({self.key: block}, over_time=True)
        ((_, part, skipped),) = take(from_groups([group]))[0].rows()
        return part, skipped

    def _blocks(self, buffered: list[Any]) -> Iterator[Feed]:
        for are_feeds, ticks in itertools.groupby(buffered, lambda each: isinstance(each, Feed)):
            if are_feeds:
                for run in _runs(jax.device_get(list(ticks))):
                    yield _block(run, self.recipe.metric.shape + run[0].form.row, self.recipe.dtype)
                continue
            while numbers := list(itertools.islice(ticks, _MOST_TICKS)):
                padded = np.pad(numbers, (0, _padded(len(numbers)) - len(numbers)))
                mask = np.arange(len(padded)) < len(numbers)
                yield checked_feed(self._entry, [Feed(self.key, padded, (mask,))], True)


def _runs(ticks: list[Feed]) -> Iterator[list[Feed]]:
    """Neighbours that can be stacked, in bounded memory."""
    run, widest = ticks[:1], ticks[0].size
    for tick in ticks[1:]:
        widest = max(widest, tick.size)
        is_full = len(run) >= _MOST_TICKS or (len(run) + 1) * widest > MOST_ELEMENTS
        if is_full or tick.form._replace(shape=run[0].shape) != run[0].form:
            yield run
            run, widest = [], tick.size
        run.append(tick)
    yield run


def _block(ticks: list[Feed], kept: tuple[int, ...], dtype: np.dtype) -> Feed:
    """Prepared ticks, stacked and padded to one of a few shapes, since each shape compiles."""
    widths = [math.prod(tick.shape) // math.prod(kept) for tick in ticks]
    shape = (_padded(len(ticks)), _padded(max(widths)), *kept)

    def stacked(*arrays: Array) -> np.ndarray:
        block = np.zeros(shape, arrays[0].dtype)
        for row, array, width in zip(block, arrays, widths, strict=False):
            row[:width] = array.reshape(width, *kept)
        return block

    observed = jax.tree.map(stacked, *(Feed("", x.value, integers=x.integers) for x in ticks))
    mask, weights, skipped = stacked(*(wanted(x.masks, x.shape) for x in ticks)), [], []
    if any(tick.weights for tick in ticks):
        weights = [stacked(*(weights_of(tick.weights, tick.shape) for tick in ticks)).astype(dtype)]
    if any(tick.skipped for tick in ticks):
        counts = (sum(unmasked(tick.skipped), np.zeros(tick.shape, np.uint32)) for tick in ticks)
        skipped = [(stacked(*counts), ())]
    form = Form.of(observed)._replace(rows=ticks[0].form.rows)
    return with_observed(Feed("", None, (mask,), (*weights,), (*skipped,), form=form), observed)


def _padded(size: int) -> int:
    """The next power of 4."""
    return 4 ** math.ceil((max(size, 1) - 1).bit_length() / 2)
