"""Background threads that run tasks in order, and the errors that they owe the caller."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

_QUEUE_SIZE = 256


class Failures:
    """Keeps the first error from the background until the caller's thread can raise it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first: BaseException | None = None
        self._later = 0

    @contextlib.contextmanager
    def caught(self, activity: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # even sys.exit() in a callback must not end the thread
            with self._lock:
                if self._first is None:
                    error.add_note(f"The Reporter met this while {activity}, and carried on.")
                    self._first = error
                else:
                    self._later += 1

    def raise_first(self) -> None:
        with self._lock:
            error, later = self._first, self._later
            self._first, self._later = None, 0
        if error is not None:
            if later:
                error.add_note(f"{later} more error(s) followed it.")
            raise error


class Worker:
    """One thread behind a bounded queue, which blocks when it is full and never drops a task."""

    def __init__(self, activity: str, failures: Failures) -> None:
        self._activity = activity
        self._failures = failures
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(_QUEUE_SIZE)
        self._thread = threading.Thread(target=self._run, name="jaxmetrics", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def wait(self) -> None:
        """Returns once the tasks submitted so far have run."""
        if self._thread.is_alive():
            reached = threading.Event()
            self.submit(reached.set)
            reached.wait()

    def stop(self) -> None:
        """Runs the remaining tasks and ends the thread."""
        if self._thread.is_alive():
            self._tasks.put(None)
            self._thread.join()

    def _run(self) -> None:
        while task := self._tasks.get():
            with self._failures.caught(self._activity):
                task()
