"""Runs any metric on buffered values, a block of puts at a time, in a `Metrics` state."""

import math
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.metric import Metric
from jaxmetrics.core.metrics import Metrics, entries_of
from jaxmetrics.core.results import HostResults
from jaxmetrics.core.values import Input, Masked
from jaxmetrics.host.logged.track import MOST_ELEMENTS
from jaxmetrics.host.logged.values import Deferred, capture_numbers
from jaxmetrics.host.results import read_now
from jaxmetrics.logs.meters import Meter
from jaxmetrics.stats.bins import Heatmap

_MOST_TICKS = 1024


class Blocked(Meter):
    """For the metrics that have no form on the host. They work in JAX's default float."""

    def __init__(self, key: str, metric: Metric) -> None:
        super().__init__(key, metric.lifetime)
        self._metric, self._state = metric, Metrics({key: metric})
        self._sources = entries_of(self._state)[key].sources
        self._kept = metric.shape + ((len(metric.grid),) if isinstance(metric, Heatmap) else ())
        self._ticks: list[list[Deferred]] = []
        self._widest = 0
        self._checked: Any = None

    def capture(self, value: Any) -> list[Deferred]:
        sides = value if len(self._sources) > 1 else [value]
        entries = [capture_numbers(self.key, side) for side in sides]
        tick = [x if isinstance(x, Deferred) else Deferred(np.asarray(x)) for x in entries]
        signature = [(side.array.shape, side.array.dtype) for side in tick]
        if signature != self._checked:
            blanks = [Input(self.key, np.zeros(*each)) for each in signature]
            self._metric._feed(blanks, timed=False)
            self._checked = signature
        return tick

    def add(self, entry: list[Deferred]) -> None:
        widest = max(side.array.size for side in entry)
        count = len(self._ticks)
        if count >= _MOST_TICKS or (count + 1) * max(self._widest, widest) > MOST_ELEMENTS:
            self._fold()
        self.fed, self._widest = True, max(self._widest, widest)
        self._ticks.append(entry)

    def report(self, into: HostResults) -> None:
        self._fold()
        results = read_now(self._state)
        into.values |= results.values
        into.kinds |= results.kinds
        into.edges |= results.edges

    def reset(self) -> None:
        self._fold()
        self._state = self._state.reset()
        self.fed &= self.lifetime

    def _fold(self) -> None:
        ticks, self._ticks, self._widest = self._ticks, [], 0
        if ticks:
            blocks = map(self._block, zip(*ticks, strict=True))
            self._state = self._state.extend(dict(zip(self._sources, blocks, strict=True)))

    def _block(self, ticks: tuple[Deferred, ...]) -> Masked:
        """The ticks, stacked and padded to one of a few shapes, since each shape compiles."""
        arrays = jax.device_get([tick.array for tick in ticks])
        rows = [array.reshape(-1, *self._kept) for array in arrays]
        whole = all(row.dtype.kind in "biu" for row in rows)
        shape = (_padded(len(rows)), _padded(max(map(len, rows))), *self._kept)
        values, mask = np.zeros(shape, np.int64 if whole else np.float64), np.zeros(shape, bool)
        for at, (tick, row) in enumerate(zip(ticks, rows, strict=True)):
            values[at, : len(row)] = row
            mask[at, : len(row)] = (
                tick.mask is None
                or np.broadcast_to(np.asarray(tick.mask), tick.array.shape).reshape(row.shape) != 0
            )
        return Masked(values, mask)


def _padded(size: int) -> int:
    """The next power of 4."""
    return 4 ** math.ceil((max(size, 1) - 1).bit_length() / 2)
