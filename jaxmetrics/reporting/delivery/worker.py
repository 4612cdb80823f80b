"""Background threads that run tasks in order, such as the calls to one writer."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence

from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.results.record import Record, Writer
from jaxmetrics.runs.outcomes import tell_outcome

QUEUE_BYTES = 64 * 2**20

_POLL_SECONDS = 0.005
_LONG_WAIT_SECONDS = 60

Task = Callable[[], object]


class Worker:
    """One thread behind a queue that counts its bytes.

    Submitting never blocks, so no thread of a Reporter can hold up another, and a signal handler
    may submit. Whoever brings new data asks `is_full` first.
    """

    def __init__(self, activity: str, failures: Failures) -> None:
        self._activity, self._failures = activity, failures
        self._tasks: queue.SimpleQueue[tuple[Task, int, int | None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._bytes_in = self._bytes_out = 0
        self._last_progress: float | None = None  # None while idle
        self.stopped = threading.Event()  # an interrupted `Thread.join` cannot be resumed
        self.thread = threading.Thread(target=self._run, name="jaxmetrics", daemon=True)
        self.thread.start()

    @property
    def is_full(self) -> bool:
        return self._bytes_in - self._bytes_out >= QUEUE_BYTES

    @property
    def stalled_seconds(self) -> float:
        """How long it has had work without finishing any of it successfully."""
        since = self._last_progress
        return 0.0 if since is None else time.monotonic() - since

    def submit(self, task: Task, size: int = 0, step: int | None = None) -> None:
        """Queues a task that holds `size` bytes. An error names its `step`."""
        with self._lock:
            self._bytes_in += size
            self._tasks.put((task, size, step))

    def mark(self) -> threading.Event:
        """An event that is set once the tasks submitted so far have run."""
        reached = threading.Event()
        self.submit(reached.set)
        return reached

    def has_reached(self, mark: threading.Event) -> bool:
        """Waits a moment for a mark. A thread that has stopped reaches no more of them."""
        return self.stopped.is_set() or mark.wait(0.05)

    def wait(self) -> None:
        """Returns once the tasks submitted so far have run."""
        mark = self.mark()
        while not self.has_reached(mark):
            pass

    def stop(self) -> None:
        """Ends the thread after the tasks submitted so far."""
        self._tasks.put(None)

    def _run(self) -> None:
        while item := self._tasks.get():
            self._run_task(*item)
            del item  # or an idle thread would keep its last record alive
            if self._tasks.empty():
                self._last_progress = None
        self.stopped.set()

    def _run_task(self, task: Task, size: int, step: int | None) -> None:
        self._last_progress = self._last_progress or time.monotonic()
        with self._failures.caught(self._activity, step):
            task()
            self._last_progress = time.monotonic()
        self._bytes_out += size


class WriterQueue(Worker):
    """One writer, to which every call comes from this one thread."""

    def __init__(self, writer: Writer, failures: Failures) -> None:
        self.name = type(writer).__name__
        self._writer, self._drops = writer, failures.only_warn
        self.records_in = self.records_out = 0
        super().__init__(f"writing to {self.name}", failures)

    def write(self, records: Sequence[Record], sizes: Sequence[int]) -> None:
        """Takes or drops one report's records together, so that a long history is never cut."""
        if self._drops and self.is_full:
            message = f"{self.name} has fallen behind, and its queue is full."
            self._failures.count(f"Records dropped for {self.name}", message, len(records))
            return
        self.records_in += len(records)
        for record, size in zip(records, sizes, strict=True):
            self.submit(functools.partial(self._write, record), size, record.step)

    def flush(self) -> threading.Event:
        if hasattr(self._writer, "flush"):
            self.submit(self._writer.flush)
        return self.mark()

    def close(self, ending: BaseException | None, is_first_process: bool) -> None:
        if is_first_process or self.records_in:  # or else the runs are another process's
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
            self.records_out += 1
