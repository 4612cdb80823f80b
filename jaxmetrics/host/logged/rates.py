"""Throughputs: per second of a logger's interval, and per second spent in a timed block."""

import collections
import dataclasses
import time
from collections.abc import Mapping

from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.track import Track, per_second


def throughput_key(key: str) -> str:
    return f"{key}_throughput"


@dataclasses.dataclass
class _Block:
    units_key: str
    seconds: float = 0.0  # not yet in the ratio
    units: float = 0  # of this interval's, those already in the ratio


class Rates:
    """Clocks are never stored: a restored logger measures only what it does from then on."""

    def __init__(self) -> None:
        self._born = self._start = time.perf_counter()
        self._earlier: dict[str, float] = collections.defaultdict(int)
        self._last: dict[str, float] = {}
        self._blocks: dict[str, _Block] = {}

    def of(self, track: Track, end: float | None = None) -> float:
        """The interval's rate. Before its `end`, one with nothing yet reads as the last one."""
        if end is None and not track.gained and track.key in self._last:
            return self._last[track.key]
        return per_second(track.gained, (end or time.perf_counter()) - self._start)

    def report(self, track: Track, into: HostResults, end: float | None) -> None:
        key = throughput_key(track.key)
        if track.settings.throughput == "interval":
            into.values[key] = self.of(track, end)
            return
        into.values[f"{key}/throughput_since_last_reduce"] = self.of(track, end)
        into.values[f"{key}/throughput_since_last_restore"] = per_second(
            self._earlier[track.key] + track.gained, (end or time.perf_counter()) - self._born
        )

    def start_interval(self, tracks: Mapping[str, Track], now: float) -> None:
        for key, track in tracks.items():
            if track.settings.throughput:
                self._last[key] = per_second(track.gained, now - self._start)
                self._earlier[key] += track.gained
        for block in self._blocks.values():
            block.seconds = block.units = 0
        self._start = now

    def add_block(self, key: str, units_key: str, seconds: float) -> None:
        self._blocks.setdefault(key, _Block(units_key)).seconds += seconds

    def settle_blocks(self, tracks: Mapping[str, Track]) -> None:
        """Feeds each block's ratio. Sums do not care whether units came in the block or after."""
        for key, block in self._blocks.items():
            counted = tracks.get(block.units_key)
            if counted is None or not counted.settings.is_total:
                continue
            counted.fold()
            if block.seconds or counted.gained != block.units:
                tracks[key].append((counted.gained - block.units, block.seconds))
                tracks[key].fold()
                block.seconds, block.units = 0, counted.gained

    def forget(self, key: str) -> None:
        for known in (self._earlier, self._last, self._blocks):
            known.pop(key, None)
        for block in self._blocks.values():
            if block.units_key == key:
                block.units = 0
