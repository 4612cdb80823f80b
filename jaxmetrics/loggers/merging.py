"""The keys of a `MetricsLogger`: a store that takes in device states and workers' results."""

import collections
import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.loggers.accumulator import NOTHING, Accumulator, Increment
from jaxmetrics.loggers.device import Taken
from jaxmetrics.loggers.exports import Export, Ledger, Share, random_name
from jaxmetrics.loggers.metrics import DeviceState, Throughput, canonical
from jaxmetrics.loggers.options import described
from jaxmetrics.loggers.rates import RateAccumulator, Stopwatch
from jaxmetrics.loggers.reducers import Part
from jaxmetrics.loggers.results import Results
from jaxmetrics.loggers.store import Store
from jaxmetrics.results.kinds import Flat

_MOST_DEVICE_STATES = 8


class MergingStore(Store):
    def __init__(self, lock: threading.RLock) -> None:
        super().__init__(lock)
        self.ledger = Ledger()
        self.stopwatches: dict[str, Stopwatch] = {}
        self._device_states: collections.deque[tuple[str, list[Taken]]] = collections.deque()
        self._holders: dict[str, set[str]] = {}  # by key, the loggers whose snapshots it has
        self._name, self._serial = random_name(), 0

    @property
    def sender(self) -> str:
        return f"{self._name}-{os.getpid()}"  # a forked copy is another sender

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
            self._holders.pop(key, None)
            self.stopwatches.pop(key, None)
            self.ledger.forget(key)
            for each in self.stopwatches.values():
                if each.units_key == key:
                    each.units = 0
        super().delete(doomed)

    def replace(self, each: Accumulator, captured: object) -> None:
        """Makes one value a key's only one."""
        each.fold()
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
                if self._holders and not (each.lifetime and isinstance(each.metric, DeviceState)):
                    self._holders.pop(each.key, None)  # each interval may average other workers
        for stopwatch in self.stopwatches.values():
            stopwatch.seconds = stopwatch.units = 0
        self.clear(end)
        export = Export(self.sender, self._serial, metrics, snapshots, self.ledger.send())
        return Results.of(results, export, self._parents)

    def merge(self, shares: Sequence[Share], beside: Mapping[str, Accumulator]) -> None:
        """Takes in the shares and adds the keys `beside` them, or does neither."""
        targets = dict(beside)
        snapshots: dict[str, dict[tuple[str, str], Part]] = collections.defaultdict(dict)
        for export, routes in shares:
            for source, key in routes.items():
                if key not in targets:
                    targets[key] = self.accumulator_for(key, export.metrics[source])
                _check_same(key, targets[key].metric, export.metrics[source])
                if source in export.snapshots:
                    snapshots[key][export.sender, source] = None  # this fixes their order
        for export, routes in sorted(shares, key=lambda each: each.export.serial):
            for source in routes.keys() & export.snapshots.keys():
                snapshots[routes[source]][export.sender, source] = export.snapshots[source]
        self.settle(self.accumulators.values())
        deltas, names = self.ledger.unseen(shares, targets)
        pooled = {}
        for key, each in targets.items():
            new = [delta[key] for delta in deltas if key in delta]
            parts = [*snapshots[key].values()] if key in snapshots else [one.part for one in new]
            pooled[key] = each.reducer.pool(parts), sum(one.skipped for one in new)
        self.add(targets)
        self.ledger.remember(names)
        for key, (part, skipped) in pooled.items():
            targets[key].absorb(part, skipped)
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
                each = self.accumulators[keys.join(prefix, key)]
                each.absorb(part, skipped)
                if each.lifetime:
                    holders[each.key] = {self.sender}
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

    def _cannot_derive(self, names: list[str], results: Flat) -> None:
        results.update(dict.fromkeys(names, math.nan))
        if names:
            warnings.warn(
                f"The Derived keys {names[:8]} read NaN, since this logger lacks their inputs or "
                "their functions. A function comes with each log_metrics. It is not in "
                "get_state(), and a pickle holds it only if it is defined at a module's top level.",
                stacklevel=5,
            )


def _check_same(key: str, old: Metric, new: Metric) -> None:
    if old is not new and canonical(old) != canonical(new):
        raise ValueError(
            f"Key {key!r} is {described(old)} in one place and {described(new)} in another, which "
            "cannot be merged. Use the same settings everywhere, or another key."
        )
