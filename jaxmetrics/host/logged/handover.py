"""What `reduce()` hands to a parent, and the bookkeeping that makes each value count once.

New values travel in parcels. A parcel has a random name and never changes, so a logger can tell
one that it has met before: in a repeated result, or in one from a logger that was restored.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxmetrics.core import keys
from jaxmetrics.core.record import Kind
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.reducers import Part
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.track import News, Track, reducer_for

Parcel = dict[str, News]

_MOST_REMEMBERED = 1024
_MOST_UNSENT = 16
_SAVED, _REDUCED = "s", "r"  # a parcel's name starts with what sealed it


def random_name() -> str:
    return os.urandom(8).hex()


@dataclasses.dataclass(frozen=True)
class Handover:
    """The state that a result carries. `serial` counts its sender's results."""

    sender: str
    serial: int
    settings: dict[str, Settings]
    snapshots: dict[str, Part]
    parcels: dict[str, Parcel]


class Results(dict[str, Any]):
    """A nested dict of results that also carries what is needed to merge and to write it.

    Attributes:
        kinds: As in `Record`, for the keys whose kind cannot be inferred.
        edges: As in `Record`.
    """

    kinds: dict[str, Kind]
    edges: dict[str, tuple[float, ...]]
    _handover: Handover

    @classmethod
    def of(cls, flat: HostResults, handover: Handover) -> "Results":
        results = cls(keys.nest(flat.values))
        results.kinds, results.edges, results._handover = flat.kinds, flat.edges, handover
        return results


def _children(results: Any) -> tuple[list[Any], tuple[str, ...]]:
    names = tuple(sorted(results))
    return [(jax.tree_util.DictKey(name), results[name]) for name in names], names


def _plain_dict(names: tuple[str, ...], values: Iterable[Any]) -> Any:
    return dict(zip(names, values, strict=True))


# Otherwise `jax.tree.map` would take a dict's subclass for a leaf.
jax.tree_util.register_pytree_with_keys(Results, _children, _plain_dict)


def handovers_of(results: Iterable[Any]) -> list[Handover]:
    if isinstance(results, Mapping):
        raise TypeError("Expected a list of results, but got one dict. Pass [result].")
    results = [each for each in results if not (type(each) is dict and not each)]
    for each in results:
        if not isinstance(each, Results):
            raise TypeError(
                f"Only what reduce() returned can be merged, but got {each!r:.80}. A copy made "
                "with dict(), a branch, JSON and peek() hold the numbers without their weights. "
                "Pass the whole result (it pickles), or log plain numbers with log_dict."
            )
    return [each._handover for each in results]


class Ledger:
    """The parcels that a logger has yet to send, and the names of those that it has counted."""

    def __init__(self, unsent: dict[str, Parcel] | None = None, seen: Iterable[str] = ()) -> None:
        self.unsent = unsent or {}
        self.seen: dict[str, dict[str, None]] = {_SAVED: {}, _REDUCED: {}}
        self.remember(list(seen))

    def seal(self, tracks: Mapping[str, Track], *, saved: bool) -> None:
        """Packs the tracks' news. One that is `saved` may come back from a restored copy."""
        news = {key: track.take_news() for key, track in tracks.items()}
        if parcel := {key: each for key, each in news.items() if not each.is_empty}:
            name = (_SAVED if saved else _REDUCED) + random_name()
            self.unsent[name] = parcel
            self.remember([name] if saved else [])
        if len(self.unsent) > _MOST_UNSENT:
            first, second, *_ = self.unsent
            settings = {key: track.settings for key, track in tracks.items()}
            self.unsent[first] = _joined([self.unsent[first], self.unsent.pop(second)], settings)

    def send(self) -> dict[str, Parcel]:
        parcels, self.unsent = self.unsent, {}
        return parcels

    def forget(self, key: str) -> None:
        self.unsent = {
            name: {other: news for other, news in parcel.items() if other != key}
            for name, parcel in self.unsent.items()
        }

    def unseen(self, handovers: Sequence[Handover], prefix: str) -> tuple[list[Parcel], list[str]]:
        """Each sender's uncounted news as one parcel, and the names to remember afterward."""
        names: dict[str, None] = {}
        by_sender: dict[str, list[Parcel]] = {each.sender: [] for each in handovers}
        settings = {key: value for each in handovers for key, value in each.settings.items()}
        for handover in sorted(handovers, key=lambda each: each.serial):
            for name, parcel in handover.parcels.items():
                name = keys.join(name, prefix)
                if name not in names and name not in self.seen[name[0]]:
                    by_sender[handover.sender].append(parcel)
                names[name] = None
        return [_joined(parcels, settings) for parcels in by_sender.values()], list(names)

    def remember(self, names: Sequence[str]) -> None:
        for name in names:
            self.seen[name[0]].pop(name, None)
            self.seen[name[0]][name] = None
        for seen in self.seen.values():
            while len(seen) > max(_MOST_REMEMBERED, len(names)):
                del seen[next(iter(seen))]


def _joined(parcels: list[Parcel], settings: Mapping[str, Settings]) -> Parcel:
    """One sender's parcels, oldest first, as one."""

    def join(earlier: Parcel, later: Parcel) -> Parcel:
        return earlier | {
            key: earlier.get(key, News()).then(news, reducer_for(settings[key]))
            for key, news in later.items()
        }

    return functools.reduce(join, parcels) if parcels else {}
