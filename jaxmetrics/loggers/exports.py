"""What `reduce()` hands to a parent logger, and the bookkeeping that makes each value count once.

A parent may get the same result twice, or get the same values from a worker and from its restored
checkpoint. So new values travel in *deltas*. A delta has a random name and never changes, and a
parent's `Ledger` remembers the names that it has counted. Keys that cannot be cut into deltas, such
as EMAs, travel whole as *snapshots*, and replace what the parent had. `merging.py` does the merge.
"""

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.loggers.accumulator import NOTHING, Accumulator, Increment
from jaxmetrics.loggers.reducers import Part

Delta = dict[str, Increment]

_MOST_REMEMBERED = 1024
_MOST_UNSENT = 16
_SAVED, _REDUCED = "s", "r"  # a delta's name starts with what sealed it

_random = random.Random()  # a program may seed the shared one, and os.urandom is slow
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def random_name() -> str:
    return _random.randbytes(8).hex()


class Export(NamedTuple):
    """The state that a result carries. `serial` counts its sender's results."""

    sender: str
    forebears: Sequence[str]
    serial: int
    metrics: dict[str, Metric]
    snapshots: dict[str, Part]
    deltas: dict[str, Delta]


class Share(NamedTuple):
    """The keys of an export that one merge takes, and the keys that they go to."""

    export: Export
    routes: dict[str, str]

    def marks(self, delta: str) -> Iterator[tuple[str, str, str | None]]:
        """Each key, with the names that say it was counted: with its branch, or with all keys."""
        for source, target in self.routes.items():
            branch, place = source.rpartition("/")[0], target.rpartition("/")[0]
            prefix = f"/{target}".removesuffix(f"/{source}")
            whole = None if prefix == f"/{target}" else delta + prefix
            yield source, f"{keys.join(delta, place)}//{branch}", whole


class Ledger:
    """The deltas that a logger has yet to send, and the names of those that it has counted."""

    def __init__(self, unsent: dict[str, Delta] | None = None, seen: Iterable[str] = ()) -> None:
        self.unsent = unsent or {}
        self.seen: dict[str, dict[str, None]] = {_SAVED: {}, _REDUCED: {}}
        self.remember(list(seen))

    def seal(self, accumulators: Mapping[str, Accumulator], *, saved: bool) -> None:
        """Packs what is unsent. A delta that is `saved` may come back from a restored copy."""
        delta = {}
        for key, each in accumulators.items():
            if each.unsent is not NOTHING and each.unsent is not None:
                delta[key], each.unsent = each.unsent, NOTHING
        if delta:
            name = (_SAVED if saved else _REDUCED) + random_name()
            self.unsent[name] = delta
            if saved:
                self.remember([name])
        if len(self.unsent) > _MOST_UNSENT:
            first, second, *_ = self.unsent
            self.unsent[first] = _joined(
                [self.unsent[first], self.unsent.pop(second)], accumulators
            )

    def send(self) -> dict[str, Delta]:
        deltas, self.unsent = self.unsent, {}
        return deltas

    def forget(self, key: str) -> None:
        self.unsent = {
            name: {other: increment for other, increment in delta.items() if other != key}
            for name, delta in self.unsent.items()
        }

    def unseen(
        self, shares: Sequence[Share], accumulators: Mapping[str, Accumulator]
    ) -> tuple[list[Delta], list[str]]:
        """Each sender's uncounted values as one delta, and the names to remember afterward."""
        names: dict[str, None] = {}
        taken: set[tuple[str, str, str]] = set()
        by_sender: dict[str, list[Delta]] = {each.export.sender: [] for each in shares}
        for share in sorted(shares, key=lambda each: each.export.serial):
            export, routes = share
            for name, delta in export.deltas.items():
                seen, marks, new = self.seen[name[0]], list(share.marks(name)), {}
                for key, branch, whole in marks:
                    counted = branch in seen or whole in seen or (name, key, routes[key]) in taken
                    if key in delta and not counted:
                        new[routes[key]] = delta[key]
                        taken.add((name, key, routes[key]))
                by_sender[export.sender].append(new)
                whole, *others = {mark[2] for mark in marks}
                if whole and not others and len(routes) == len(export.metrics):
                    names[whole] = None
                else:
                    names |= dict.fromkeys(mark[1] for mark in marks)
        return [_joined(deltas, accumulators) for deltas in by_sender.values()], list(names)

    def remember(self, names: Sequence[str]) -> None:
        for name in names:
            self.seen[name[0]].pop(name, None)
            self.seen[name[0]][name] = None
        for seen in self.seen.values():
            while len(seen) > max(_MOST_REMEMBERED, len(names)):
                del seen[next(iter(seen))]


def _joined(deltas: list[Delta], accumulators: Mapping[str, Accumulator]) -> Delta:
    """One sender's deltas, oldest first, as one."""
    joined: Delta = {}
    for delta in deltas:
        for key, later in delta.items():
            earlier, reducer = joined.get(key), accumulators[key].reducer
            joined[key] = later if earlier is None else earlier.then(later, reducer)
    return joined
