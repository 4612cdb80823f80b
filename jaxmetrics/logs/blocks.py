"""Runs any metric on buffered values, a block of puts at a time, in a `Metrics` state."""

import math
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.checks import checked_feed
from jaxmetrics.core.feeds import Feed, Form, Observations, prepared
from jaxmetrics.core.layout import Entry
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.metrics import Metrics, entries_of, from_groups, groups_of
from jaxmetrics.core.results import HostResults
from jaxmetrics.core.values import Input
from jaxmetrics.host.logged.track import MOST_ELEMENTS
from jaxmetrics.host.logged.values import Deferred, capture_numbers
from jaxmetrics.host.results import read_now
from jaxmetrics.logs.meters import Meter

_MOST_TICKS = 1024


class _Transformed(Entry):
    """A key whose values have been through its transform already."""

    transform = None


class Blocked(Meter):
    """For the metrics that have no form on the host. They work in JAX's default float."""

    def __init__(self, key: str, metric: Metric) -> None:
        super().__init__(key, metric.lifetime)
        self._state = Metrics({key: metric})
        self._entry = _Transformed(key, metric, entries_of(self._state)[key].sources)
        self._ticks: list[Feed] = []
        self._widest = 0

    def capture(self, value: Any) -> Feed:
        inputs = []
        for side in value if len(self._entry.sources) > 1 else [value]:
            entry = capture_numbers(self.key, side)
            given = entry if isinstance(entry, Deferred) else Deferred(entry)
            inputs.append(Input(self.key, given.array, () if given.mask is None else (given.mask,)))
        feed = checked_feed(self._entry, inputs, over_time=False)
        return prepared(self._entry.recipe.metric, False, feed)

    def add(self, entry: Feed) -> None:
        count, is_full = len(self._ticks), False
        if count:
            is_full = (count + 1) * max(self._widest, entry.size) > MOST_ELEMENTS
            is_full |= self._ticks[0].form.structure != entry.form.structure
            is_full |= self._ticks[0].form.dtypes != entry.form.dtypes
        if is_full or count >= _MOST_TICKS:
            self._fold()
        self.fed, self._widest = True, max(self._widest, entry.size)
        self._ticks.append(entry)

    def report(self, into: HostResults) -> None:
        self._fold()
        for name, found in vars(read_now(self._state)).items():
            vars(into)[name] |= found

    def reset(self) -> None:
        self._fold()
        self._state = self._state.reset()
        self.fed &= self.lifetime

    def _fold(self) -> None:
        ticks, self._ticks, self._widest = self._ticks, [], 0
        if ticks:
            (group,) = groups_of(self._state)
            block = _block(jax.device_get(ticks), self._entry.metric.shape)
            self._state = from_groups([group.updated({self.key: block}, over_time=True)])


def _block(ticks: list[Feed], kept: tuple[int, ...]) -> Feed:
    """Prepared ticks, stacked and padded to one of a few shapes, since each shape compiles."""
    widths = [math.prod(tick.shape) // math.prod(kept) for tick in ticks]
    shape = (_padded(len(ticks)), _padded(max(widths)), *kept)

    def stacked(*arrays: np.ndarray) -> np.ndarray:
        block = np.zeros(shape, arrays[0].dtype)
        for row, array, width in zip(block, arrays, widths, strict=False):
            row[:width] = array.reshape(width, *kept)
        return block

    def is_wanted(tick: Feed) -> np.ndarray:
        wanted = np.ones(tick.shape, bool)
        for mask in tick.masks:
            wanted &= mask
        return wanted

    given: Observations = jax.tree.map(stacked, *(tick.given for tick in ticks))
    return Feed(given, (stacked(*map(is_wanted, ticks)),), (), (), Form.of(given))


def _padded(size: int) -> int:
    """The next power of 4."""
    return 4 ** math.ceil((max(size, 1) - 1).bit_length() / 2)
