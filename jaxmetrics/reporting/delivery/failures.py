"""What goes wrong in the background, and how the caller hears of it."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterator

from jaxmetrics.results.secrets import without_secrets


class Failures:
    """Keeps the first error until the caller's thread can raise it, or else warns of errors."""

    def __init__(self, only_warn: bool) -> None:
        self.only_warn = only_warn
        self._lock = threading.RLock()  # a signal handler may flush while its thread holds this
        self._first: BaseException | None = None
        self._later = 0
        self._counts: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def caught(self, activity: str, step: int | None = None) -> Iterator[None]:
        """Stops an error, even `sys.exit()` in a callback, from ending the thread."""
        try:
            yield
        except BaseException as error:
            where = activity if step is None else f"{activity} at step {step}"
            if self.only_warn and isinstance(error, Exception):
                self.count(f"Errors while {activity}", f"The Reporter met {error!r} while {where}.")
            else:
                self.keep(error, f"The Reporter met this while {where}, and carried on.")

    def keep(self, error: BaseException, note: str = "") -> None:
        """Has the caller's next call raise the error."""
        with self._lock:
            if self._first is None:
                if note:
                    error.add_note(note)
                self._first = error
            else:
                self._later += 1

    def raise_first(self) -> None:
        if self._first is None:
            return
        with self._lock:
            error, later = self._first, self._later
            self._first, self._later = None, 0
        if error is not None:
            if later:
                error.add_note(f"{later} more error(s) followed it.")
            raise error

    def count(self, what: str, message: str, number: int = 1) -> None:
        """Counts a recurring problem, and warns as the count reaches 1, 10, 100 and so on."""
        with self._lock:
            before = self._counts[what]
            self._counts[what] = total = before + number
        if not before or len(str(total)) > len(str(before)):
            self.warn(f"{message} {what} so far: {total}.")

    def warn_of_totals(self) -> None:
        counts, self._counts = self._counts, collections.Counter()
        for what, total in counts.items():
            self.warn(f"{what} in all: {total}.")

    def warn(self, message: str) -> None:
        try:
            warnings.warn(without_secrets(message), stacklevel=1)
        except Warning as error:  # the user's filter makes it an error, which the caller should get
            self.keep(error)
