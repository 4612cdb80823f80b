"""Follows logs as they grow, reading only what is new.

`find_sources` lists each file with its size and version, so a run whose listing is unchanged costs
no request at all. Of a log that has changed, the last bytes that were read are read again. If they
are still the same, the log has grown. If not, it was replaced, as a restart or a new CSV column
does, and it is read from its start.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import outcomes
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.finding import Source
from jaxmetrics.runs.logs import Log, Reader, empty_log
from jaxmetrics.runs.outcomes import StoredOutcome
from jaxmetrics.runs.storage import Entry, Location

_TAIL_SIZE = 1024
_NOTHING = empty_log()


class News(NamedTuple):
    """What a poll found.

    Attributes:
        log: The records that no earlier poll gave, in the order of writing.
        starts_over: Whether `log` is the whole log, and so replaces what earlier polls gave.
            That is so on the first poll of a run, and after its log was replaced.
        outcome: The run's present outcome, as `read_outcome` gives it. One that cannot be read
            is None, with a warning.
    """

    log: Log
    starts_over: bool
    outcome: StoredOutcome | None


@dataclasses.dataclass
class _Bookmark:
    """How many bytes of a log have been read, the last of those, and the parts that held them."""

    position: int = 0
    tail: bytes = b""
    parts_read: list[parts.Part] | None = None

    def read_on(self, log: Location, its_parts: list[parts.Part], reader: Reader) -> bool:
        """Feeds the reader what is new. False if the log no longer starts with what was read."""
        if its_parts == self.parts_read:
            return True
        to_compare = self.tail
        for place, data in parts.blocks(its_parts, self.position - len(self.tail)):
            known = min(len(to_compare), len(data))
            if data[:known] != to_compare[:known]:
                return False
            to_compare = to_compare[known:]
            if new := data[known:]:
                reader.feed(log, new)
                follows = place + known == self.position
                self.tail = (self.tail * follows + new[-_TAIL_SIZE:])[-_TAIL_SIZE:]
                self.position = place + len(data)
        self.parts_read = its_parts
        return not to_compare


class Follower:
    """Remembers how far one run has been read, and keeps none of its numbers."""

    def __init__(self, step: str | Sequence[str]) -> None:
        self._step = step
        self._listing: list[Entry] | None = None
        self._reader: Reader | None = None
        self._bookmarks: dict[Location, _Bookmark] = {}
        self._outcome: StoredOutcome | None = None
        self._outcome_entries: list[Entry] = []
        self._damage: ValueError | None = None

    def poll(self, source: Source) -> News:
        """What is new in the run, given its source as `find_sources` has just found it.

        After an `OSError`, the next poll starts over. A damaged log raises a `ValueError`, and is
        not read again until it changes.
        """
        if source.listing == self._listing:
            if self._damage is not None:
                raise self._damage.with_traceback(None)
            return News(_NOTHING, False, self._outcome)
        self._listing = self._damage = None
        try:
            self._read_outcome(source)  # first, so that a run that has ended has all its records
            news = source.despite_changes(self._read)
        except ValueError as error:
            self._listing, self._damage = source.listing, error
            raise
        self._listing = source.listing
        return news

    def _read_outcome(self, source: Source) -> None:
        entries = [entry for entry in source.listing if entry.file.name == outcomes.FILE_NAME]
        if entries != self._outcome_entries:
            self._outcome = None
            try:
                if entries:
                    self._outcome = outcomes.read_outcome(entries[0].file.parent)
            except ValueError as error:
                warnings.warn(without_secrets(str(error)), stacklevel=1)
            self._outcome_entries = entries

    def _read(self, source: Source) -> News:
        logs = source.logs()
        reader, self._reader = self._reader, None  # after an error, its place is unknown
        if reader is not None and (log := self._what_is_new(logs, reader)) is not None:
            self._reader = reader
            return News(log, False, self._outcome)
        # A log that is seen to grow is not complete, whatever its last row looks like.
        at_end = reader is None or not self._has_grown(logs)
        reader, self._bookmarks = source.reader(self._step), {log: _Bookmark() for log in logs}
        for file, its_parts in logs.items():
            self._bookmarks[file].read_on(file, its_parts, reader)
        log = reader.take(at_end=at_end)
        self._reader = reader
        return News(log, True, self._outcome)

    def _what_is_new(self, logs: dict[Location, list[parts.Part]], reader: Reader) -> Log | None:
        """The new records, or None if the run must be read from its start."""
        if logs.keys() != self._bookmarks.keys():  # a new event file means a restart
            return None
        for log, its_parts in logs.items():
            if not (reader.can_go_on and self._bookmarks[log].read_on(log, its_parts, reader)):
                return None
        return reader.take(at_end=False) if reader.can_go_on else None

    def _has_grown(self, logs: dict[Location, list[parts.Part]]) -> bool:
        read = sum(bookmark.position for bookmark in self._bookmarks.values())
        return sum(part.entry.size for part in itertools.chain(*logs.values())) > read
