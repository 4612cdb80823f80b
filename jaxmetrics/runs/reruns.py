"""A job in a used folder whose config is not the run's.

With a `resume_step`, the user has said that it is the same run. Without one, the job is judged by
what it writes. If it repeats a key at a step that the run has reached, it is another experiment,
and is refused. If it goes past the run's end, it continues the run, whose config it then replaces.
If it does neither, it is a late evaluation, and the run keeps its config.
"""

import contextlib
import io
from collections.abc import Callable, Iterator

from jaxmetrics.results.record import Record
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.formats import csv, events, jsonl
from jaxmetrics.runs.resuming import Piece, Reached, training_step
from jaxmetrics.runs.storage import Location


class OtherConfig:
    """Judges the records of such a job, for all its writers alike.

    Attributes:
        refusal: Once a record has been refused, why. All later ones are refused too.
        late_record: The job's newest record, as long as it is a late evaluation.
    """

    def __init__(self, folder: Location, changes: str) -> None:
        self.refusal = ""
        self.late_record: Record | None = None
        self._has_taken_over = False
        self._folder, self._changes = folder, changes
        self._reached = Reached(_pieces_in(folder))

    def check(self, record: Record) -> None:
        """Raises if the job is another experiment."""
        repeated = self._reached.repeated_by(record)
        if repeated and not self.refusal:
            self.refusal = (
                f"{without_secrets(str(self._folder))} holds a run with another config "
                f"({self._changes}), and this job would write its {min(repeated)!r} again from "
                f"step {training_step(record)}. For a new experiment, use another folder, or pass "
                "run= or config= with each report. To go on from a checkpoint, give the writer its "
                "step as resume_step=. To replace the run, pass resume_step=-1."
            )
        if self.refusal:
            self.late_record = None
            raise ValueError(self.refusal)

    def admit(self, record: Record, store_config: Callable[[Record], None]) -> None:
        """Makes the job's config the run's, once a record lies past the run's end."""
        if not self._has_taken_over:
            self.late_record = record
            if training_step(record) > self._reached.furthest:
                store_config(record)
                self._has_taken_over, self.late_record = True, None


def _pieces_in(folder: Location) -> Iterator[Piece]:
    """The records in all of a folder's logs, since this job may write other formats."""
    if not storage.list_entries(folder):
        return
    for name, read in ((jsonl.FILE_NAME, jsonl.pieces), (csv.FILE_NAME, csv.pieces)):
        with contextlib.suppress(ValueError):  # another program's file, which is not the run's log
            yield from read(io.BytesIO(parts.read_log(folder / name)), folder / name)
    with contextlib.suppress(ImportError):
        for file in events.files_in(folder):
            yield from file.pieces()
