"""Prepares a log for a run that restarts from a checkpoint.

The job will train the steps after its checkpoint again, so their old records must make way. They
are *superseded*: moved to a file beside the log, and never deleted. Each format only has to cut its
file into `Piece`s, such as rows, and tell the step of each.
"""

import contextlib
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.storage import Location

# Stand-ins for the step of a row that has none.
KEEP = -math.inf  # such as a header
TORN = math.inf  # the unfinished last row that a crash left


class Piece(NamedTuple):
    """A piece of a log file, and the step by which `resume_step` judges it."""

    data: bytes
    step: float


Reader = Callable[[BinaryIO, Location], Iterator[Piece]]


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


def supersede(
    pieces: Callable[[], Iterator[Piece]],
    replace: Callable[[Iterable[bytes]], None],
    resume_step: int | None,
    aside: Location,
) -> float:
    """Moves a torn piece and those past `resume_step` to `aside`. Returns the last step left."""

    def stays(piece: Piece) -> bool:
        return piece.step < TORN if resume_step is None else piece.step <= resume_step

    def set_aside() -> None:
        earlier = [aside.read_bytes()] if aside.is_file() else []
        moved = (piece.data for piece in pieces() if not stays(piece))
        storage.replace(aside, itertools.chain(earlier, moved))

    furthest, all_stay = KEEP, True
    for piece in pieces():
        if stays(piece):
            furthest = max(furthest, piece.step)
        else:
            all_stay = False
    if not all_stay:
        patiently(aside, set_aside)
        replace(piece.data for piece in pieces() if stays(piece))
    return furthest


def reopen(log: LogFile, read: Reader, resume_step: int | None, first: Record | None) -> None:
    """Supersedes a text log's rows. Without `resume_step`, warns if `first` repeats a step."""

    def pieces() -> Iterator[Piece]:
        with log.open() as file:
            yield from read(file, log.location)

    name = Path(log.location.name)
    aside = log.location.with_name(f"{name.stem}.superseded{name.suffix}")
    furthest = supersede(pieces, log.replace, resume_step, aside)
    if resume_step is None and first is not None and training_step(first) <= furthest:
        warnings.warn(
            f"{log.location} already reaches step {furthest}, and now gets step "
            f"{training_step(first)}, so its curves may mix two runs. Use a new folder, or pass "
            "resume_step= to supersede the records past a checkpoint.",
            stacklevel=1,
        )
