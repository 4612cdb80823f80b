"""Makes room in a log for a job that trains some steps again.

Each curve must come from one line of attempts, so the old values at those steps must make way. They
are *superseded*: moved to a file beside the log, and never deleted. `resume_step` supersedes whole
records. Beyond that, a key that a job writes supersedes its own earlier values from that step on.

Each format only has to cut its files into `Piece`s, such as rows, with their steps and keys.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jaxmetrics.core.keys import DROPPED, FIRST_NONFINITE, NONFINITE, is_under, parents
from jaxmetrics.results.kinds import is_counted
from jaxmetrics.results.record import Record
from jaxmetrics.results.text import encodable, printable
from jaxmetrics.results.writable import results_of
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.storage import Location

# Stand-ins for the step of a row that has none.
KEEP = -math.inf  # such as a header
TORN = math.inf  # the unfinished last row that a crash left


class Piece(NamedTuple):
    """A piece of a log file.

    Attributes:
        step: As `training_step` gives it.
        only: Gives the bytes of the piece with just some of its keys.
    """

    data: bytes
    step: float
    keys: Collection[str] = ()
    only: Callable[[Collection[str]], bytes] = lambda keys: b""


class StoredFile(NamedTuple):
    """A file with earlier records, and the file `aside` that takes those that are superseded."""

    pieces: Callable[[], Iterator[Piece]]
    replace: Callable[[Iterable[bytes]], None]
    aside: Location


def text_file(log: LogFile, read: Callable[[BinaryIO, Location], Iterator[Piece]]) -> StoredFile:
    """An open JSON Lines or CSV log, which `read` cuts into pieces."""

    def pieces() -> Iterator[Piece]:
        with log.open() as file:
            yield from read(file, log.location)

    name = Path(log.location.name)
    aside = log.location.with_name(f"{name.stem}.superseded{name.suffix}")
    return StoredFile(pieces, log.replace, aside)


def check_resume_step(resume_step: int | None) -> int | None:
    """The setting as a Python integer, though it may come from a checkpoint as an array."""
    if resume_step is None:
        return None
    if not isinstance(resume_step, bool):  # True would pass for step 1 and supersede the run
        with contextlib.suppress(TypeError):
            return operator.index(resume_step)
    raise TypeError(
        f"resume_step must be the checkpoint's step as an integer, but got {resume_step!r}."
    )


def training_step(record: Record) -> int:
    """The step of the record's report. With `against=`, its own step is another counter."""
    return int(record.step if record.origin_step is None else record.origin_step)


class Reached:
    """How far earlier jobs have got.

    Attributes:
        steps: The highest step of each stored key.
        furthest: The highest step of all.
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.steps: dict[str, float] = {}
        self.furthest, self.is_torn = KEEP, False
        for piece in pieces:
            if piece.step == TORN:
                self.is_torn = True
            elif piece.step >= self.furthest:
                self.furthest = piece.step
                self.steps.update(dict.fromkeys(piece.keys, piece.step))
            else:
                self.steps |= {k: piece.step for k in piece.keys if self._of(k) < piece.step}
        # CSV and event files have a key for each element of an array, such as `reward/0`.
        self._spellings = collections.defaultdict(list)
        for stored in self.steps:
            for name in (printable(stored), *parents(printable(stored))):
                self._spellings[name].append(stored)
                if not name.rpartition("/")[2].isdecimal():
                    break
        self._related: dict[str, list[str]] = {}

    def repeated_by(self, record: Record) -> dict[str, float]:
        """The stored keys that a record goes back over, each with the step that it has reached."""
        step = training_step(record)
        if step > self.furthest:
            return {}

        def repeated(keys: Iterable[str]) -> dict[str, float]:
            related = (stored for key in keys for stored in self._related_to(key))
            return {stored: self.steps[stored] for stored in related if self.steps[stored] >= step}

        return repeated(record.kinds) and repeated(written_keys(record))

    def _of(self, key: str) -> float:
        return self.steps.get(key, KEEP)

    def _related_to(self, key: str) -> list[str]:
        """The stored keys with this key's values, or with the counts of those that it skipped."""
        if key not in self._related:
            counts = itertools.product((NONFINITE, DROPPED), (key, *parents(key)))
            names = [] if is_under(key, FIRST_NONFINITE) else [key, *map("/".join, counts)]
            found = (self._spellings.get(printable(name), ()) for name in names)
            self._related[key] = list(itertools.chain(*found))
        return self._related[key]


def repaired(files: Sequence[StoredFile]) -> Reached:
    """Moves aside what a crash has left of a record, and tells how far the files reach."""
    reached = Reached(_pieces(files))
    if reached.is_torn:
        _move(files, lambda piece: piece.step == TORN)
    return reached


def supersede_past(files: Sequence[StoredFile], resume_step: int) -> Reached:
    """Supersedes the records past a checkpoint."""
    _move(files, lambda piece: piece.step > resume_step)
    return Reached(_pieces(files))


def supersede_repeated(files: Sequence[StoredFile], reached: Reached, record: Record) -> None:
    """Supersedes the values that a record goes back over, and brings `reached` up to date."""
    first, last = training_step(record), reached.repeated_by(record)

    def moved_keys(piece: Piece) -> Collection[str] | bool:
        if piece.step < first or not piece.keys:
            return piece.step >= first
        # Any values past `last` are this job's own.
        moved = {key for key in piece.keys if piece.step <= last.get(key, KEEP)}
        return moved and moved | {key for key in piece.keys if is_under(key, FIRST_NONFINITE)}

    _move(files, moved_keys)
    reached.steps |= dict.fromkeys(last, first - 1)  # at most
    reached.furthest = max(reached.steps.values())


def withdraw(files: Sequence[StoredFile], earlier: Reached, keys: set[str]) -> None:
    """Supersedes the values that a job has added under some keys, none of which it repeated."""
    added = keys.union(*map(Reached(_pieces(files))._related_to, keys))
    _move(
        files, lambda piece: {k for k in piece.keys if k in added and piece.step > earlier._of(k)}
    )


def _move(files: Sequence[StoredFile], chosen: Callable[[Piece], Collection[str] | bool]) -> None:
    """Moves the chosen keys of each piece aside, or for True the whole piece."""

    def part(piece: Piece, *, aside: bool) -> bytes:
        moved = chosen(piece)
        if isinstance(moved, bool) or len(moved) in (0, len(piece.keys)):
            return piece.data if bool(moved) == aside else b""
        return piece.only(moved if aside else set(piece.keys).difference(moved))

    def set_aside(file: StoredFile) -> None:
        earlier = [file.aside.read_bytes()] if storage.entry_of(file.aside) else []
        moved = (part(piece, aside=True) for piece in file.pieces())
        storage.replace(file.aside, itertools.chain(earlier, moved))

    for file in files:
        if any(map(chosen, file.pieces())):
            patiently(file.aside, functools.partial(set_aside, file))
            file.replace(part(piece, aside=False) for piece in file.pieces())


def _pieces(files: Sequence[StoredFile]) -> Iterator[Piece]:
    return (piece for file in files for piece in file.pieces())


def written_keys(record: Record) -> list[str]:
    """The keys with a value, or a non-finite one. An evaluation may have empty keys of training."""
    with_data = dict(results_of(record))
    return [
        key for key in record.kinds if encodable(key) in with_data or is_counted(key, with_data)
    ]
