"""Changes log files such that a crash or a full disk costs nothing that they already hold."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxmetrics.core.record import Record
from jaxmetrics.writers.storage import append, replace

# Stand-ins for the step of a row that has none.
KEEP = -math.inf  # such as a header
TORN = math.inf  # the unfinished last row that a crash left


class Piece(NamedTuple):
    """A piece of a log file, and the step by which `resume_step` judges it."""

    data: bytes
    step: float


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
    """The step on the scale of checkpoints, even for a record made by `against=`."""
    return int(record.step if record.origin_step is None else record.origin_step)


def supersede(
    path: Path, read: Callable[[Path], Iterator[Piece]], resume_step: int | None, aside: Path
) -> float:
    """Moves a torn row and those past `resume_step` to `aside`. Returns the furthest step left."""

    def stays(row: Piece) -> bool:
        return row.step < TORN if resume_step is None else row.step <= resume_step

    furthest, all_stay = KEEP, True
    for row in read(path):
        if stays(row):
            furthest = max(furthest, row.step)
        else:
            all_stay = False
    if not all_stay:
        append(aside, b"".join(row.data for row in read(path) if not stays(row)))
        replace(path, (row.data for row in read(path) if stays(row)))
    return furthest


def reopen(
    path: Path, read: Callable[[Path], Iterator[Piece]], resume_step: int | None, first: Record
) -> None:
    """Readies a text log that already has rows for the first record of a new process."""
    furthest = supersede(path, read, resume_step, path.with_suffix(f".superseded{path.suffix}"))
    if resume_step is None and training_step(first) <= furthest:
        warnings.warn(
            f"{path} already reaches step {furthest}, and now gets step {training_step(first)}, "
            "so its curves may mix two runs. Use a new folder, or pass resume_step= to supersede "
            "the records past a checkpoint.",
            stacklevel=1,
        )
