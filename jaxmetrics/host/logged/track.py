"""One logged key: its buffer, what it reads, and what it has yet to hand on."""

import functools
import math
import threading
from typing import Any, NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.device import States
from jaxmetrics.host.logged.reducers import REDUCERS, Part, Reducer
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.values import size_of
from jaxmetrics.host.logged.windows import Items, Numbers

MOST_ENTRIES = 2048
MOST_ELEMENTS = 2**20


@functools.lru_cache(maxsize=1024)
def reducer_for(settings: Settings) -> Reducer:
    if settings.recipe is not None:
        return States(settings)
    if settings.statistic in ("series", "item_series", "item"):
        return Items(settings)
    if settings.window or settings.percentiles:
        return Numbers(settings)
    return REDUCERS[settings.statistic](settings)


class News(NamedTuple):
    """Values that a parent has not seen yet, and how many more were not finite."""

    part: Part = None
    skipped: Any = 0

    def then(self, later: "News", reducer: Reducer) -> "News":
        return News(reducer.then(self.part, later.part), self.skipped + later.skipped)

    @property
    def is_empty(self) -> bool:
        return self.part is None and not any_skipped(self.skipped)


NO_NEWS = News()


def any_skipped(count: Any) -> bool:
    return bool(count if isinstance(count, int) else count.any())


class Track:
    """Numbers may be appended to `buffer` from any thread. All else needs the owner's lock.

    Attributes:
        held: The part that the key reads.
        skipped: Non-finite values since the last `clear`.
        news: What came since it was last taken.
        gained: For a total, what it grew by since the last `clear`.
    """

    def __init__(self, key: str, settings: Settings, lock: threading.RLock) -> None:
        self.key, self.settings, self.reducer = key, settings, reducer_for(settings)
        self.spelling: tuple[Any, ...] = ()  # the options that were checked last
        self.buffer: list[Any] = []
        self.limit = MOST_ENTRIES
        self.held: Part = None
        self.skipped: Any = 0
        self.news = NO_NEWS
        self.gained: float = 0
        self._elements = 0
        self._lock = lock

    def append(self, entry: Any) -> None:
        """Buffers what `reducer.capture` returned."""
        self.buffer.append(entry)
        if type(entry) not in (float, int):
            self._elements += size_of(entry)
        if len(self.buffer) >= self.limit or self._elements > MOST_ELEMENTS:
            self.make_room()

    def make_room(self) -> None:
        """Folds the buffer, but for the newest arrays, which a device may still be computing."""
        with self._lock:
            elements, count = self._elements, len(self.buffer)
            self.fold(count // 2 if elements else count)
            self._elements = elements and sum(map(size_of, self.buffer))

    def fold(self, count: int | None = None) -> None:
        """Folds the oldest buffered entries, by default all."""
        entries = self.buffer[:count]
        if not entries:
            return
        del self.buffer[: len(entries)]
        self._elements = 0
        try:
            folded = self.reducer.fold(entries, self.held)
        except KeyboardInterrupt:  # it may have been waiting for a device
            self.buffer[:0] = entries
            raise
        self.absorb(*folded)

    def absorb(self, part: Part, skipped: Any) -> None:
        """Takes in values that came after all that it holds."""
        reducer, earlier = self.reducer, self.held
        self.held = reducer.then(earlier, part)
        self.skipped = self.skipped + skipped
        if reducer.is_snapshot:
            unsent = None
        else:
            unsent = self.held if self.news.part is earlier else reducer.then(self.news.part, part)
        self.news = News(unsent, self.news.skipped + skipped)
        if part is not None and self.settings.is_total:
            self.gained += reducer.value(part)
        # A fold copies all kept values, so folds grow rarer as those grow.
        self.limit = max(MOST_ENTRIES, reducer.length(self.held))

    def report(self, into: HostResults) -> None:
        self.reducer.report(self.key, self.held, into)
        self.report_skipped(into)

    def report_skipped(self, into: HostResults) -> None:
        if any_skipped(self.skipped):
            into.values[f"{keys.NONFINITE}/{self.key}"] = self.skipped

    def clear(self) -> None:
        """Starts a new interval."""
        self.skipped = self.gained = 0
        if self.settings.clear:
            self.held = None


def per_second(amount: float, seconds: float) -> float:
    return amount / seconds if seconds > 0 else math.nan
