"""The keys of a `MetricsLogger`: a store that takes in device states and workers' results."""

import collections
import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.loggers.accumulator import (
    NOTHING,
    Accumulator,
    Increment,
    RateAccumulator,
    Stopwatch,
)
from jaxmetrics.loggers.device import Taken
from jaxmetrics.loggers.exports import Export, Ledger, Share, random_name
from jaxmetrics.loggers.metrics import DeviceState, Throughput, canonical
from jaxmetrics.loggers.reducers import Part
from jaxmetrics.loggers.results import Results
from jaxmetrics.loggers.store import Store
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats.ema import Ema

_MOST_DEVICE_STATES = 8


class _Snapshot(NamedTuple):
    """A key's whole part, as one logger had it in its result number `serial`."""

    sender: str
    source: str
    serial: int
    part: Part
    forebears: Sequence[str] = ()


class MergingStore(Store):
    """A store that merges.

    Attributes:
        forebears: The senders that it was restored from, whose place it takes in a parent.
        restored: For a total that no merge has renewed since a restore, the loggers that it had.
    """

    def __init__(self, lock: threading.RLock) -> None:
        super().__init__(lock)
        self.ledger = Ledger()
        self.stopwatches: dict[str, Stopwatch] = {}
        self.forebears: Sequence[str] = ()
        self.restored: dict[str, int] = {}
        self._device_states: collections.deque[tuple[str, list[Taken]]] = collections.deque()
        self._snapshots: dict[str, list[_Snapshot]] = {}  # by key, those that it is pooled from
        self._name, self._serial = random_name(), 0

    @property
    def sender(self) -> str:
        return f"{self._name}-{os.getpid()}"  # a forked copy is another sender

    def loggers_in_totals(self) -> dict[str, int]:
        """How many loggers have a share in each lifetime key from `log_metrics`, if several."""
        return {
            key: len(snapshots)
            for key, snapshots in self._snapshots.items()
            if len(snapshots) > 1 and _adds_up(self.accumulators[key].metric)
        } | self.restored

    def accumulator_for(self, key: str, metric: Metric) -> Accumulator:
        """The key's accumulator if it has one, or else a new one that is still to be added."""
        if found := self.accumulators.get(key):
            _check_same(key, found.metric, metric)
            return found
        if isinstance(metric, Throughput):
            found = RateAccumulator(key, metric, self.lock, self.born, self.start)
        else:
            found = Accumulator(key, metric, self.lock)
        found.unsent = NOTHING
        return found

    def declare(self, metrics: Mapping[str, Metric]) -> None:
        self.add({key: self.accumulator_for(key, metric) for key, metric in metrics.items()})

    def delete(self, doomed: Iterable[str]) -> None:
        self._take_in_device_states(keep=0)
        for key in doomed:
            self._snapshots.pop(key, None)
            self.restored.pop(key, None)
            self.stopwatches.pop(key, None)
            self.ledger.forget(key)
            for each in self.stopwatches.values():
                if each.units_key == key:
                    each.units = 0
        super().delete(doomed)

    def replace(self, each: Accumulator, captured: object) -> None:
        """Makes one value a key's only one."""
        each.fold()
        self._snapshots.pop(each.key, None)
        part, skipped = each.reducer.fold([captured], None)
        if each.is_total and each.lifetime:
            each.held, part = part, None
        else:
            self.ledger.forget(each.key)
            each.held, each.unsent, each.gained = None, Increment(None, each.skipped), 0
        each.absorb(part, skipped)

    def add_device_state(self, prefix: str, taken: list[Taken]) -> None:
        self._device_states.append((prefix, taken))
        self._take_in_device_states(keep=_MOST_DEVICE_STATES)

    def settle(self, accumulators: Iterable[Accumulator]) -> None:
        """Folds all that is on its way to these keys, which may wait for a device."""
        if self._device_states:
            self._take_in_device_states(keep=0)
        for accumulator in accumulators:
            accumulator.fold()
        for key, each in self.stopwatches.items():
            each.settle(self.accumulators[key], self.accumulators.get(each.units_key))

    def reduce(self) -> Results:
        accumulators = self.accumulators.values()
        self.settle(accumulators)
        end = time.perf_counter()
        results = self.read(accumulators, end)
        self.ledger.seal(self.accumulators, saved=False)
        self._serial += 1
        metrics, snapshots = {}, {}
        for each in accumulators:
            metrics[each.key] = each.metric
            if each.reducer.is_snapshot:
                snapshots[each.key] = each.held
                if self._snapshots and not _adds_up(each.metric):
                    self._snapshots.pop(each.key, None)  # each interval may average other workers
        for stopwatch in self.stopwatches.values():
            stopwatch.seconds = stopwatch.units = 0
        self.clear(end)
        deltas = self.ledger.send()
        export = Export(self.sender, self.forebears, self._serial, metrics, snapshots, deltas)
        return Results.of(results, export, self._parents)

    def merge(self, shares: Sequence[Share], beside: Mapping[str, Accumulator]) -> None:
        """Takes in the shares and adds the keys `beside` them, or does neither."""
        targets = dict(beside)
        arrived = collections.defaultdict(list)
        for export, routes in shares:
            for source, key in routes.items():
                if key not in targets:
                    targets[key] = self.accumulator_for(key, export.metrics[source])
                _check_same(key, targets[key].metric, export.metrics[source])
                if source in export.snapshots:
                    part = export.snapshots[source]
                    arrived[key].append(
                        _Snapshot(export.sender, source, export.serial, part, export.forebears)
                    )
        self.settle(self.accumulators.values())
        snapshots = {key: self._newest(key, new) for key, new in arrived.items()}
        for key in arrived:
            if _adds_up(targets[key].metric):
                self._check_total(key, snapshots[key], arrived[key])
        deltas, names = self.ledger.unseen(shares, targets)
        pooled = {}
        for key, each in targets.items():
            increments = [delta[key] for delta in deltas if key in delta]
            parts = [one.part for one in snapshots.get(key, increments)]
            pooled[key] = Increment(each.reducer.pool(parts), sum(x.skipped for x in increments))
        self.add(targets)
        self.ledger.remember(names)
        self._snapshots |= snapshots
        self.restored = {key: count for key, count in self.restored.items() if key not in arrived}
        for key, increment in pooled.items():
            targets[key].absorb(*increment)

    def _newest(self, key: str, new: list[_Snapshot]) -> list[_Snapshot]:
        """Each logger's newest snapshot of a key, so that one which is absent now still counts."""
        held = self._snapshots.get(key, [])
        known = {each.sender for each in held}
        replaced = {name for each in new if each.sender not in known for name in each.forebears}
        replaced.discard(self.sender)  # workers may start from their root's state
        newest: dict[tuple[str, str], _Snapshot] = {}
        for each in [each for each in held if each.sender not in replaced] + new:
            if each.serial >= newest.get((each.sender, each.source), each).serial:
                newest[each.sender, each.source] = each
        return list(newest.values())

    def _check_total(self, key: str, snapshots: list[_Snapshot], new: list[_Snapshot]) -> None:
        """Refuses a merge after which a total might lack a share, or hold one twice."""
        if len(snapshots) < self.restored.get(key, 0):
            raise ValueError(
                f"The lifetime key {key!r} was restored as the total of {self.restored[key]} "
                f"loggers, but this merge has the values of {len(snapshots)}. Pass all workers' "
                "results in the first merge. If there are fewer now, delete the key before it."
            )
        absent = {each.sender for each in snapshots} - {self.sender, *(x.sender for x in new)}
        if absent and len(snapshots) > len(self._snapshots[key]):
            raise ValueError(
                f"The lifetime key {key!r} has a new worker and lacks an earlier one. If the new "
                "one carries the other's values, restore its logger too, or delete the key before "
                "this merge. If both count, pass the earlier one's latest result again."
            )

    def _take_in_device_states(self, keep: int) -> None:
        while len(self._device_states) > keep:
            prefix, taken = self._device_states.popleft()
            try:
                rows = [row for group in taken for row in group.rows()]
            except KeyboardInterrupt:
                self._device_states.appendleft((prefix, taken))
                raise
            for name, part, skipped in rows:
                key = keys.join(prefix, name)
                reducer = self.accumulators[key].reducer
                if reducer.is_snapshot:
                    own = _Snapshot(self.sender, key, self._serial, part)
                    self._snapshots[key] = self._newest(key, [own])
                    part = reducer.pool([each.part for each in self._snapshots[key]])
                self.accumulators[key].absorb(part, skipped)

    def _cannot_derive(self, names: list[str], results: Flat) -> None:
        results.update(dict.fromkeys(names, math.nan))
        if names:
            warnings.warn(
                f"The Derived keys {names[:8]} read NaN, since this logger lacks their inputs or "
                "their functions. A function comes with each log_metrics. It is not in "
                "get_state(), and a pickle holds it only if it is defined at a module's top level.",
                stacklevel=5,
            )


def _adds_up(metric: Metric) -> bool:
    """Whether a key's snapshots are the workers' shares of one total, and not their averages."""
    return isinstance(metric, DeviceState) and not isinstance(metric.metric, Ema)


def _check_same(key: str, old: Metric, new: Metric) -> None:
    if old is not new and canonical(old) != canonical(new):
        raise ValueError(
            f"Key {key!r} is {old!r} in one place and {new!r} in another, which "
            "cannot be merged. Use the same settings everywhere, or another key."
        )
