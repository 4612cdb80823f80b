"""The threads between a Reporter's caller and its writers.

The reading thread waits for the device and notes the time, and does nothing else, so that nothing
slow can shift a rate. The delivering thread runs the callbacks. Then each writer has a thread of
its own. Only the caller ever waits for room in a queue, so whatever was accepted reaches every
writer that works.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable

import jax

from jaxmetrics.host import processes
from jaxmetrics.reporting.delivery import exits, sizes, worker
from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.delivery.worker import Worker, WriterQueue
from jaxmetrics.results.record import Record, Writer
from jaxmetrics.runs.outcomes import outcome_of

# Seconds without progress after which we stop waiting for a writer, in the cases where we may.
FLUSH_PATIENCE = 10.0
CLOSE_PATIENCE = 60.0
CTRL_C_PATIENCE = 5.0

# So at most 256 reports wait ahead of the writers' queues, where a kill would lose them for all.
_SMALLEST_REPORT = worker.QUEUE_BYTES // 256

Records = Callable[[], list[Record]]  # gives finished records, on the delivering thread


class Pipeline:
    """Takes records to the writers, in order."""

    def __init__(self, writers: Iterable[Writer], failures: Failures, at_close: Records) -> None:
        self.failures, self._at_close = failures, at_close
        self._queues = [WriterQueue(writer, failures) for writer in _checked(writers)]
        self._reading = Worker("reading results", self.failures)
        self._delivering = Worker("delivering records", self.failures)
        self._threads = [each.thread for each in (self._delivering, *self._queues)]
        self._patience = CLOSE_PATIENCE if failures.only_warn else math.inf
        self._process = os.getpid()
        self._is_closed = False
        self.exit = exits.ExitHooks(self._drain_at_exit, self.close, failures)

    def check_usable(self) -> None:
        self._check_caller()
        if self._is_closed:
            raise ValueError(
                "This Reporter is closed. Report inside its with block; a jitted function keeps "
                "streaming to the Reporter that it was traced with."
            )

    def read(
        self, make: Callable[[], list[Record]], finish: Callable[..., list[Record]], size: int
    ) -> None:
        """Queues records that hold about `size` bytes.

        `make` runs on the reading thread, and may wait for a device. `finish` then gets its records
        on the delivering thread.
        """
        self._wait_for_room(self._reading, self._delivering)
        size, to_writers = max(size, _SMALLEST_REPORT), processes.is_first()
        self._reading.submit(
            lambda: self._hand_over(functools.partial(finish, make()), size, to_writers), size
        )

    def deliver(self, records: Records, size: int, to_writers: bool) -> None:
        """Queues records past the reading thread, which may be waiting for their computation."""
        self._wait_for_room(self._delivering)
        self._hand_over(records, max(size, _SMALLEST_REPORT), to_writers)

    def in_turn(self, task: Callable[[], None]) -> None:
        """Runs a task on the delivering thread, after all that was queued before it."""
        self._reading.submit(lambda: self._delivering.submit(task))

    def flush(self) -> None:
        self._check_caller()
        self._drain(FLUSH_PATIENCE if self.failures.only_warn else math.inf)
        self.failures.raise_first()

    def close(self) -> None:
        if os.getpid() != self._process:  # the writers are the parent's to close
            return
        self._check_caller()
        if not self._is_closed:
            error = self.exit.error()
            self._hurry(error)
            try:
                jax.effects_barrier()
            except BaseException as later:  # a computation failed, or Ctrl-C came
                error = error or later
                self._hurry(later)
                raise
            finally:
                self._shut_down(error)
        self.failures.raise_first()

    def _check_caller(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This Reporter was inherited through fork, which copies none of its threads. "
                "Make a new Reporter, with new writers, in the child process."
            )
        if threading.current_thread() in self._threads:
            raise ValueError(
                "A callback or writer cannot call its Reporter. To add results to a record, return "
                "them from a callback as a dict."
            )

    def _wait_for_room(self, *stages: Worker) -> None:
        for stage in stages:
            while stage.is_full:
                time.sleep(0.001)
        for queue in self._queues:
            queue.wait_for_room(lambda: self._patience)

    def _hand_over(self, finished: Records, size: int, to_writers: bool) -> None:
        def deliver() -> None:
            records = finished()  # every process runs the callbacks
            if to_writers and records:
                held = list(map(sizes.of_record, records))
                for queue in self._queues:
                    queue.write(records, held)

        self._delivering.submit(deliver, size)

    def _hurry(self, error: BaseException | None) -> None:
        """A job that was told to stop does not wait for a hung writer forever."""
        if outcome_of(error) == "interrupted":
            patience = CTRL_C_PATIENCE if isinstance(error, KeyboardInterrupt) else CLOSE_PATIENCE
            self._patience = min(self._patience, patience)

    def _drain(self, patience: float) -> None:
        if not self._is_closed:
            jax.effects_barrier()
        self._reading.wait()
        self._delivering.wait()
        for queue, flushed in [(queue, queue.flush()) for queue in self._queues]:
            if not queue.wait_for(flushed, lambda: patience):
                message = f"{queue.name} is making no progress, so flush did not wait for it."
                self.failures.count(f"Flushes without {queue.name}", message)

    def _drain_at_exit(self) -> None:
        if os.getpid() == self._process:
            self._hurry(self.exit.error())
            self._drain(self._patience)

    def _shut_down(self, ending: BaseException | None) -> None:
        self._is_closed = True
        self.exit.cancel()
        to_writers = processes.is_first()

        def after_reading() -> None:
            self._hand_over(self._at_close, 0, to_writers)
            for queue in self._queues:
                self._delivering.submit(functools.partial(queue.close, ending, to_writers))
            self._delivering.stop()

        self._reading.submit(after_reading)
        self._reading.stop()
        try:
            self._wait_until_closed()
        except (KeyboardInterrupt, SystemExit) as error:  # working writers still get to finish
            self._hurry(error)
            self._wait_until_closed()
            raise

    def _wait_until_closed(self) -> None:
        self._reading.stopped.wait()
        self._delivering.stopped.wait()
        for queue in self._queues:
            if not queue.wait_for(queue.stopped, lambda: self._patience):
                self.failures.warn(
                    f"{queue.name} is making no progress, so the Reporter closed without it. "
                    f"Records that it has not written: {queue.records_in - queue.records_out}."
                )
        self.failures.warn_of_totals()


def _checked(writers: Iterable[Writer]) -> list[Writer]:
    if not isinstance(writers, Iterable):
        raise TypeError("Reporter takes lists, as in Reporter([writer], callbacks=[function]).")
    # A writer that is listed twice must not get two threads.
    writers = list({id(each): each for each in writers}.values())
    for writer in writers:
        if isinstance(writer, type) or not all(hasattr(writer, m) for m in ("write", "close")):
            raise TypeError(
                f"A writer is an object with write(record) and close(), such as "
                f"writers.Console(), but got {writer!r:.80}."
            )
    return writers
