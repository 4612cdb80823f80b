"""The small file beside a log that tells whether its run has ended, and how.

A run's first record marks it as open, also after a restart. When its last writer is closed, the
file gets the outcome that the `Reporter` told. A job that is killed leaves it open.
"""

import json
import time
import typing
from typing import Literal, NamedTuple

from jaxmetrics.results.record import Outcome
from jaxmetrics.runs import storage
from jaxmetrics.runs.storage import Location
from jaxmetrics.runs.versions import NewerFormatError

FILE_NAME = "metrics.outcome.json"
VERSION = 1

State = Outcome | Literal["open"]

_STATES = (*typing.get_args(Outcome), "open")


class StoredOutcome(NamedTuple):
    """A run's state, and the time at which it entered that state, in Unix seconds."""

    state: State
    time: float


def read_outcome(folder: Location) -> StoredOutcome | None:
    """The outcome of the run in a folder.

    It is None for the logs of other tools and of earlier releases, for a run whose writers were
    closed by something other than a `Reporter`, and if a power cut has left the file empty.

    Raises:
        ValueError: The file is damaged, or in a newer format.
    """
    file = folder / FILE_NAME
    try:
        if not (data := file.read_bytes().strip(b"\0")):
            return None
        fields = json.loads(data)
        if (version := fields["version"]) <= VERSION:
            if fields["state"] not in _STATES:
                raise ValueError(f"unknown state {fields['state']!r}")
            return StoredOutcome(fields["state"], float(fields["time"]))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{file} is damaged ({error!r}). It must be a JSON object with version, state and time."
        ) from error
    raise NewerFormatError(str(file), version, VERSION)


def store_outcome(folder: Location, state: State | None) -> None:
    """Records a run's state. None, for a run that has ended in an unknown way, leaves no file."""
    if state is None:
        (folder / FILE_NAME).unlink(missing_ok=True)
        return
    text = json.dumps({"version": VERSION, "state": state, "time": time.time()})
    # Waiting for the disk would take seconds in a job with a thousand runs.
    storage.replace(folder / FILE_NAME, [f"{text}\n".encode()], tidy=False, sync=False)
