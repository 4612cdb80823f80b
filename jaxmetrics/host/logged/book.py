"""All the keys of one logger, and what happens to them together."""

import collections
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence

from jaxmetrics.core import keys
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.device import Taken
from jaxmetrics.host.logged.handover import Handover, Ledger, Share, random_name
from jaxmetrics.host.logged.rates import Rates, throughput_key
from jaxmetrics.host.logged.reducers import Part
from jaxmetrics.host.logged.results import Results
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.track import News, Track, reducer_for

_MOST_DEVICE_STATES = 8


class Book:
    """Callers hold `lock`."""

    def __init__(self, lock: threading.RLock) -> None:
        self.tracks: dict[str, Track] = {}
        self.ledger = Ledger()
        self.rates = Rates()
        self._lock = lock
        self._names: set[str] = set()  # the keys, and their throughputs
        self._parents: set[str] = set()
        self._device_states: collections.deque[tuple[str, list[Taken]]] = collections.deque()
        self._holders: dict[str, set[str]] = {}  # whose snapshots make each key
        self._name, self._serial = random_name(), 0

    @property
    def sender(self) -> str:
        return f"{self._name}-{os.getpid()}"  # a forked copy is another sender

    def __contains__(self, key: str) -> bool:
        return key in self._names or key in self._parents

    def declare(self, wanted: Mapping[str, Settings]) -> None:
        """Adds the keys that are new. If one cannot be added, none is."""
        new = {key: each for key, each in wanted.items() if key not in self.tracks}
        for key, settings in wanted.items():
            if key not in new:
                _check_same(key, self.tracks[key].settings, settings)
        names = _names_of(new)
        parents = _parents_of(names)
        for name in names:
            keys.check_not_reserved(name)
        for name, count in collections.Counter(names).items():
            if count > 1 or name in self._names:
                raise ValueError(f"Key {name!r} is also another key's throughput. Rename one.")
        if parents & self._names or any(name in parents or name in self._parents for name in names):
            keys.check_no_parents([*self._names, *names])
        self.tracks |= {key: Track(key, each, self._lock) for key, each in new.items()}
        self._names.update(names)
        self._parents |= parents

    def under(self, key: str) -> list[str]:
        """The key, or else the keys nested under it."""
        return [each for each in self.tracks if f"{each}/".startswith(f"{key}/")]

    def delete(self, doomed: Iterable[str]) -> None:
        self._take_in_device_states(keep=0)
        for key in doomed:
            del self.tracks[key]
            self._holders.pop(key, None)
            self.ledger.forget(key)
            self.rates.forget(key)
        self._names = set(_names_of({key: each.settings for key, each in self.tracks.items()}))
        self._parents = _parents_of(self._names)

    def replace(self, key: str, entry: object) -> None:
        """Makes one entry a key's only value."""
        track = self.tracks[key]
        track.fold()
        part, skipped = track.reducer.fold([entry], None)
        if track.settings.is_total and not track.settings.clear:
            track.held = part
            track.absorb(None, skipped)
            return
        self.ledger.forget(key)
        track.held, track.news, track.gained = None, News(None, track.skipped), 0
        track.absorb(part, skipped)

    def add_device_state(self, prefix: str, taken: list[Taken]) -> None:
        self._device_states.append((prefix, taken))
        self._take_in_device_states(keep=_MOST_DEVICE_STATES)

    def settle(self, tracks: Iterable[Track] | None = None) -> None:
        """Folds what is buffered, which may wait for a device."""
        self._take_in_device_states(keep=0)
        for track in self.tracks.values() if tracks is None else tracks:
            track.fold()
        self.rates.settle_blocks(self.tracks)

    def read(self, key: str = "") -> HostResults:
        """All results, or at least those that are at, above or under a key."""
        tracks: Iterable[Track] = self.tracks.values()
        if key in self._parents:
            tracks = [self.tracks[each] for each in self.under(key)]
        elif key and not key.startswith("_"):
            above = self._names & {key, *_parents_of([key])}
            if above <= self.tracks.keys():  # or else it is a throughput
                tracks = [self.tracks[each] for each in above]
        self.settle(tracks)
        return self._results(tracks, None)

    def _results(self, tracks: Iterable[Track], end: float | None) -> HostResults:
        results = HostResults()
        for track in tracks:
            track.report(results)
            if track.settings.throughput:
                self.rates.report(track, results, end)
        return results

    def reduce(self) -> Results:
        self.settle()
        end = time.perf_counter()
        results = self._results(self.tracks.values(), end)
        self.ledger.seal(self.tracks, saved=False)
        self._serial += 1
        handover = Handover(
            self.sender,
            self._serial,
            {key: track.settings for key, track in self.tracks.items()},
            {key: track.held for key, track in self.tracks.items() if track.reducer.is_snapshot},
            self.ledger.send(),
        )
        self.rates.start_interval(self.tracks, end)
        for key, track in self.tracks.items():
            track.clear()
            if track.settings.recipe is None or track.settings.clear:
                self._holders.pop(key, None)  # each interval may average other workers
        return Results.of(results, handover, self._parents)

    def merge(self, shares: Sequence[Share], beside: Mapping[str, Settings]) -> None:
        """Takes in the shares and declares the keys `beside` them, or does neither."""
        settings = dict(beside)
        snapshots: dict[str, dict[tuple[str, str], Part]] = collections.defaultdict(dict)
        for handover, routes in shares:
            for source, key in routes.items():
                each = handover.settings[source]
                _check_same(key, settings.setdefault(key, each), each)
                if source in handover.snapshots:
                    snapshots[key][handover.sender, source] = None  # this fixes their order
        for handover, routes in sorted(shares, key=lambda each: each.handover.serial):
            for source in routes.keys() & handover.snapshots.keys():
                snapshots[routes[source]][handover.sender, source] = handover.snapshots[source]
        self.settle()
        parcels, names = self.ledger.unseen(shares, settings)
        pooled = {}
        for key, each in settings.items():
            news = [parcel[key] for parcel in parcels if key in parcel]
            parts = [*snapshots[key].values()] if key in snapshots else [one.part for one in news]
            pooled[key] = reducer_for(each).pool(parts), sum(one.skipped for one in news)
        self.declare(settings)
        self.ledger.remember(names)
        for key, (part, skipped) in pooled.items():
            self.tracks[key].absorb(part, skipped)
        self._note_holders({key: {sender for sender, _ in each} for key, each in snapshots.items()})

    def _take_in_device_states(self, keep: int) -> None:
        while len(self._device_states) > keep:
            prefix, taken = self._device_states.popleft()
            try:
                rows = [row for group in taken for row in group.rows()]
            except KeyboardInterrupt:
                self._device_states.appendleft((prefix, taken))
                raise
            holders = {}
            for key, part, skipped in rows:
                track = self.tracks[keys.join(prefix, key)]
                track.absorb(part, skipped)
                if not track.settings.clear:
                    holders[track.key] = {self.sender}
            self._note_holders(holders)

    def _note_holders(self, holders: dict[str, set[str]]) -> None:
        shrunk = [key for key, each in holders.items() if self._holders.get(key, each) - each]
        self._holders |= holders
        if shrunk:
            warnings.warn(
                f"The keys {shrunk[:8]} no longer include a logger that they did before, since "
                "each merge replaces EMAs and lifetime device keys. Unless that logger was "
                "restarted, pass every worker's latest result in one call (a repeated result "
                "counts once), or give each logger a key of its own.",
                stacklevel=4,
            )


def _check_same(key: str, old: Settings, new: Settings) -> None:
    if old != new:
        raise ValueError(
            f"Key {key!r} is {old} in one place and {new} in another, which cannot be merged. "
            "Use the same settings everywhere, or another key."
        )


def _names_of(settings: Mapping[str, Settings]) -> list[str]:
    return [*settings, *(throughput_key(key) for key, each in settings.items() if each.throughput)]


def _parents_of(names: Iterable[str]) -> set[str]:
    return {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
