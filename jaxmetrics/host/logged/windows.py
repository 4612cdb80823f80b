"""Reducers that keep the values themselves, oldest first."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.reducers import REDUCERS, Part, Reducer
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.values import Observations, capture_item, on_host


def _by_age(parts: Sequence[Sequence[Any]]) -> np.ndarray:
    """The order that interleaves joined parts by age. At equal age an earlier part is newer."""
    ages = np.concatenate([np.arange(len(part))[::-1] for part in parts])
    return np.argsort(ages, kind="stable")[::-1]


class _Kept(Reducer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        size = 1 if settings.statistic == "item" else settings.window
        self._newest = slice(None if size is None else -size, None)

    def length(self, part: Part) -> int:
        return 0 if part is None else len(part)


class Numbers(_Kept):
    """A float64 vector, for a statistic of a window and for percentiles."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        statistic = REDUCERS.get(settings.statistic)
        self._statistic = statistic(Settings(settings.statistic)) if statistic else None

    def report(self, key: str, part: Part, into: HostResults) -> None:
        if self._statistic is not None:
            if part is not None:
                part = self._statistic.summed(Observations(part, None, 0), None)
            self._statistic.report(key, part, into)
            return
        wanted = self.settings.percentiles
        with np.errstate(all="ignore"):
            found = np.percentile([math.nan] if part is None else part, wanted).tolist()
        into.values.update({f"{key}/{q:.10g}": x for q, x in zip(wanted, found, strict=True)})

    def encode(self, part: Part) -> Any:
        return part.tolist()

    def decode(self, stored: Any) -> Part:
        return np.array(stored, np.float64)

    def summed(self, new: Observations, held: Part) -> Part:
        return new.values[self._newest].copy()

    def _then(self, earlier: Part, later: Part) -> Part:
        if later.size == self.settings.window:
            return later
        return np.concatenate([earlier, later])[self._newest]

    def _pool(self, parts: list[Part]) -> Part:
        return np.concatenate(parts)[_by_age(parts)[self._newest]]


class Items(_Kept):
    """A list of anything."""

    def capture(self, key: str, value: Any) -> Any:
        return capture_item(key, value)

    def fold(self, entries: list[Any], held: Part) -> tuple[Part, int]:
        items = [entry if type(entry) is float else on_host(entry) for entry in entries]
        kept = [item for item in items if not isinstance(item, float) or math.isfinite(item)]
        return kept[self._newest] or None, len(items) - len(kept)

    def report(self, key: str, part: Part, into: HostResults) -> None:
        if self.settings.statistic == "item":
            into.values[key] = math.nan if part is None else part[-1]
        else:
            into.values[key] = list(part or ())
            into.kinds[key] = "series"

    def decode(self, stored: Any) -> Part:
        return list(stored)

    def _then(self, earlier: Part, later: Part) -> Part:
        return (earlier + later)[self._newest]

    def _pool(self, parts: list[Part]) -> Part:
        joined = list(itertools.chain.from_iterable(parts))
        if self.settings.statistic == "item_series" and self.settings.window is None:
            return joined
        return [joined[index] for index in _by_age(parts)[self._newest]]
