"""One writer, behind a queue and a thread of its own."""

import functools
import threading
import time
from collections.abc import Callable, Sequence

from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.delivery.worker import Worker
from jaxmetrics.results.record import Record, Writer
from jaxmetrics.runs.outcomes import tell_outcome

_POLL_SECONDS = 0.005
_LONG_WAIT_SECONDS = 60


class WriterQueue(Worker):
    """Every call to the writer comes from this one thread."""

    def __init__(self, writer: Writer, failures: Failures) -> None:
        self.name = type(writer).__name__
        self._writer, self._drops = writer, failures.only_warn
        self._records_in = self._records_out = 0
        super().__init__(f"writing to {self.name}", failures)

    @property
    def backlog(self) -> int:
        return self._records_in - self._records_out

    def write(self, records: Sequence[Record], sizes: Sequence[int]) -> None:
        """Takes or drops one report's records together, so that a long history is never cut."""
        if self._drops and self.is_full:
            message = f"{self.name} has fallen behind, and its queue is full."
            self._failures.count(f"Records dropped for {self.name}", message, len(records))
            return
        self._records_in += len(records)
        for record, size in zip(records, sizes, strict=True):
            self.submit(functools.partial(self._write, record), size, record.step)

    def flush(self) -> threading.Event:
        if hasattr(self._writer, "flush"):
            self.submit(self._writer.flush)
        return self.mark()

    def close(self, ending: BaseException | None, is_first_process: bool) -> None:
        if is_first_process or self._records_in:  # or else the runs are another process's
            self.submit(functools.partial(tell_outcome, self._writer, ending))
        self.submit(self._writer.close)
        self.stop()

    def wait_for(self, event: threading.Event, patience: Callable[[], float]) -> bool:
        """False if the writer first makes no progress for `patience()` seconds."""
        return self._wait(lambda: self.has_reached(event), patience)

    def wait_for_room(self, patience: Callable[[], float]) -> None:
        def has_room() -> bool:
            time.sleep(_POLL_SECONDS)
            return not self.is_full

        if self.is_full and not self._drops:
            self._wait(has_room, patience)

    def _wait(self, is_done: Callable[[], bool], patience: Callable[[], float]) -> bool:
        has_warned = False
        while not is_done():
            if self.stalled_seconds > patience():
                return False
            if self.stalled_seconds > _LONG_WAIT_SECONDS and not has_warned:
                has_warned = True
                self._failures.warn(
                    f"The Reporter is waiting for {self.name}, which has written nothing for a "
                    "minute. With on_error='warn' it would go on without it."
                )
        return True

    def _write(self, record: Record) -> None:
        try:
            self._writer.write(record)
        finally:
            self._records_out += 1
