"""All the keys of one logger."""

import collections
import threading
import time
from collections.abc import Collection, Iterable, Mapping

from jaxmetrics.core import keys
from jaxmetrics.loggers.accumulator import Accumulator
from jaxmetrics.loggers.formulas import Functions, add_derived
from jaxmetrics.results.kinds import Flat


class Store:
    """Accumulators whose results fit in one nested dict. Callers hold `lock`."""

    def __init__(self, lock: threading.RLock) -> None:
        self.lock = lock
        self.accumulators: dict[str, Accumulator] = {}
        self.born = self.start = time.perf_counter()
        self._names: set[str] = set()
        self._parents: set[str] = set()
        self._derived: dict[str, Functions] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._names or key in self._parents

    def add(self, new: Mapping[str, Accumulator]) -> None:
        """Adds keys, or replaces them. If one cannot be added, none is."""
        added = [each for key, each in new.items() if key not in self.accumulators]
        names = [name for each in added for name in each.names]
        parents = _parents_of(names)
        for name, count in collections.Counter(names).items():
            keys.check_not_reserved(name)
            if count > 1 or name in self._names:
                raise ValueError(f"Key {name!r} is also another key's throughput. Rename one.")
        if parents & self._names or any(name in parents or name in self._parents for name in names):
            keys.check_no_parents([*self._names, *names])
        self.accumulators |= new
        self._names.update(names)
        self._parents |= parents
        for key, each in new.items():
            self._derived.pop(key, None)
            if isinstance(each.reducer, Functions):
                self._derived[key] = each.reducer

    def under(self, key: str) -> list[str]:
        """The key, or else the keys nested under it."""
        return [each for each in self.accumulators if keys.is_under(each, key)]

    def delete(self, doomed: Iterable[str]) -> None:
        for key in doomed:
            del self.accumulators[key]
            self._derived.pop(key, None)
        self._names = {name for each in self.accumulators.values() for name in each.names}
        self._parents = _parents_of(self._names)

    def near(self, key: str) -> Collection[Accumulator]:
        """The accumulators needed for the results at or under a key, and perhaps others."""
        if key and not key.startswith("_") and not self._derived:
            if key in self._parents:
                return [self.accumulators[each] for each in self.under(key)]
            above = self._names & {key, *keys.parents(key)}
            if above <= self.accumulators.keys():  # or else it is a throughput
                return [self.accumulators[each] for each in above]
        return self.accumulators.values()

    def read(self, accumulators: Collection[Accumulator], end: float | None = None) -> Flat:
        """The results of folded accumulators, and what can be derived from them."""
        results: Flat = {}
        for each in accumulators:
            each.report(results, end)
        if self._derived:
            formulas = {k: x.placed(self.accumulators[k].held) for k, x in self._derived.items()}
            read = {each.key for each in accumulators} - formulas.keys()
            unread = self.accumulators.keys() - read
            self._cannot_derive(add_derived(formulas, read, unread, results), results)
        return results

    def clear(self, now: float) -> None:
        """Starts a new interval for folded accumulators."""
        self.start = now
        for each in self.accumulators.values():
            each.clear(now)

    def _cannot_derive(self, names: list[str], results: Flat) -> None:
        """Deals with `Derived` keys that lack an input. By default they are left out too."""


def _parents_of(names: Iterable[str]) -> set[str]:
    return {parent for name in names for parent in keys.parents(name)}
