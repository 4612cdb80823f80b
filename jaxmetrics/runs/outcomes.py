"""How a job ended, and the small file beside each log that tells it.

A run's first record marks it as open, also after a restart. When its last writer is closed, the
file gets the outcome that the writer was told. A job that is killed leaves it open.
"""

import json
import signal
import sys
import time
import typing
from typing import Any, Literal, NamedTuple

from jaxmetrics.results.record import Outcome, Writer
from jaxmetrics.results.secrets import message_of
from jaxmetrics.results.text import encodable
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.storage import Location

FILE_NAME = "metrics.outcome.json"
VERSION = 2

State = Outcome | Literal["open"]

_STATES = (*typing.get_args(Outcome), "open")
_LONGEST_MESSAGE = 2000  # XLA's errors can list a whole program


class Failure(NamedTuple):
    """The exception that ended a job, with no secret in its message."""

    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class StoredOutcome(NamedTuple):
    """A run's outcome file.

    Attributes:
        time: When the run entered its state, in Unix seconds.
        error: For a failed run, its exception, if that is known.
        job: A name that the runs that one job wrote last have in common.
    """

    state: State
    time: float
    error: Failure | None = None
    job: str | None = None


class ErrorWatch:
    """Made at the start of a job, to find out later which exception has ended it."""

    def __init__(self) -> None:
        self._earlier = _errors()

    def error(self) -> BaseException | None:
        """The exception that is being handled or has ended the program, unless it is older."""
        return next((x for x in _errors() if not any(x is old for old in self._earlier)), None)


def _errors() -> list[BaseException]:
    # At an interactive prompt, an uncaught exception ends nothing.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return [error for error in (sys.exception(), uncaught) if error is not None]


def outcome_of(error: BaseException | None) -> Outcome:
    """How a job ended, given the exception that ended it."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    if isinstance(error, SystemExit):
        by_signal = isinstance(error.code, int) and error.code - 128 in signal.valid_signals()
        return "interrupted" if by_signal else "failed"
    return "failed" if isinstance(error, Exception) else "interrupted"


def tell_outcome(writer: Writer, error: BaseException | None) -> None:
    """Tells a writer that is about to be closed how the job ended, if it wants to know."""
    outcome = outcome_of(error)
    if hasattr(writer, "set_outcome"):
        writer.set_outcome(outcome)
    if error is not None and outcome == "failed" and hasattr(writer, "set_error"):
        writer.set_error(type(error).__name__, encodable(message_of(error)[:_LONGEST_MESSAGE]))


def read_outcome(folder: Location) -> StoredOutcome | None:
    """The outcome of the run in a folder, if it has one. See `storage.read_json`."""

    def parse(fields: dict[str, Any]) -> StoredOutcome:
        if fields["state"] not in _STATES:
            raise ValueError(f"unknown state {fields['state']!r}")
        error = Failure(**fields["error"]) if fields.get("error") else None
        return StoredOutcome(fields["state"], float(fields["time"]), error, fields.get("job"))

    return storage.read_json(folder / FILE_NAME, VERSION, parse)


def store_outcome(
    folder: Location, state: State | None, job: str, error: Failure | None = None
) -> None:
    """Records a run's state. None, for a run that has ended in an unknown way, leaves no file."""
    file = folder / FILE_NAME
    if state is None:
        return patiently(file, lambda: file.unlink(missing_ok=True))
    fields = {"version": VERSION, "state": state, "time": time.time(), "job": job}
    text = json.dumps(fields | {"error": error and error._asdict()})
    # Waiting for the disk would take seconds in a job with a thousand runs.
    patiently(file, lambda: storage.replace(file, [f"{text}\n".encode()], tidy=False, sync=False))
