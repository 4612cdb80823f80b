"""What `reduce()` hands to a parent, and the bookkeeping that makes each value count once.

New values travel in parcels. A parcel has a random name and never changes, so a logger can tell
one that it has met before: in a repeated result, or in one from a logger that was restored.
"""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.host.logged.reducers import Part
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.track import NO_NEWS, News, Track, reducer_for

Parcel = dict[str, News]

_MOST_REMEMBERED = 1024
_MOST_UNSENT = 16
_SAVED, _REDUCED = "s", "r"  # a parcel's name starts with what sealed it


def random_name() -> str:
    return os.urandom(8).hex()


class Handover(NamedTuple):
    """The state that a result carries. `serial` counts its sender's results."""

    sender: str
    serial: int
    settings: dict[str, Settings]
    snapshots: dict[str, Part]
    parcels: dict[str, Parcel]


class Share(NamedTuple):
    """The keys of a handover that one merge takes, and the keys that they go to."""

    handover: Handover
    routes: dict[str, str]

    def marks(self, parcel: str) -> Iterator[tuple[str, str, str | None]]:
        """Each key, with the names that say it was counted: with its branch, or with all keys."""
        for source, target in self.routes.items():
            branch, place = source.rpartition("/")[0], target.rpartition("/")[0]
            prefix = f"/{target}".removesuffix(f"/{source}")
            whole = None if prefix == f"/{target}" else parcel + prefix
            yield source, f"{keys.join(parcel, place)}//{branch}", whole


class Ledger:
    """The parcels that a logger has yet to send, and the names of those that it has counted."""

    def __init__(self, unsent: dict[str, Parcel] | None = None, seen: Iterable[str] = ()) -> None:
        self.unsent = unsent or {}
        self.seen: dict[str, dict[str, None]] = {_SAVED: {}, _REDUCED: {}}
        self.remember(list(seen))

    def seal(self, tracks: Mapping[str, Track], *, saved: bool) -> None:
        """Packs the tracks' news. One that is `saved` may come back from a restored copy."""
        parcel = {}
        for key, track in tracks.items():
            if not track.news.is_empty:
                parcel[key], track.news = track.news, NO_NEWS
        if parcel:
            name = (_SAVED if saved else _REDUCED) + random_name()
            self.unsent[name] = parcel
            if saved:
                self.remember([name])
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

    def unseen(
        self, shares: Sequence[Share], settings: Mapping[str, Settings]
    ) -> tuple[list[Parcel], list[str]]:
        """Each sender's uncounted news as one parcel, and the names to remember afterward."""
        names: dict[str, None] = {}
        taken: set[tuple[str, str, str]] = set()
        by_sender: dict[str, list[Parcel]] = {each.handover.sender: [] for each in shares}
        for share in sorted(shares, key=lambda each: each.handover.serial):
            handover, routes = share
            for name, parcel in handover.parcels.items():
                seen, marks, new = self.seen[name[0]], list(share.marks(name)), {}
                for key, branch, whole in marks:
                    counted = branch in seen or whole in seen or (name, key, routes[key]) in taken
                    if key in parcel and not counted:
                        new[routes[key]] = parcel[key]
                        taken.add((name, key, routes[key]))
                by_sender[handover.sender].append(new)
                whole, *others = {mark[2] for mark in marks}
                if whole and not others and len(routes) == len(handover.settings):
                    names[whole] = None
                else:
                    names |= dict.fromkeys(mark[1] for mark in marks)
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
            key: earlier.get(key, NO_NEWS).then(news, reducer_for(settings[key]))
            for key, news in later.items()
        }

    return functools.reduce(join, parcels) if parcels else {}
