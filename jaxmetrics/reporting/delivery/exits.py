"""How a job ended, and what happens at exit to a Reporter that nobody closed.

Python shuts down in steps: it stops thread pools, waits for other threads, and then runs `atexit`
hooks. Writers may need those pools, while users may still report from their own threads and hooks.
So an open Reporter is drained before the first step, and closed in the last.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older, so as to run later)
import contextlib
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from typing import Any

from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.runs.outcomes import ErrorWatch

_unclosed: list["ExitHooks"] = []


class ExitHooks:
    """Drains a Reporter as soon as Python begins to exit, and closes it later."""

    def __init__(
        self, drain: Callable[[], None], close: Callable[[], None], failures: Failures
    ) -> None:
        self._drain, self._close, self.failures = drain, close, failures
        if not isinstance(sys.unraisablehook, _LostExits):
            sys.unraisablehook = _LostExits(sys.unraisablehook)
        self._watch = ErrorWatch()
        self._is_told = False
        self._told: BaseException | None = None
        _unclosed.append(self)
        atexit.register(close)
        self._finalizer = None
        if multiprocessing.parent_process():  # a forked child ends without running `atexit`
            self._finalizer = multiprocessing.util.Finalize(None, close, exitpriority=100)

    def tell(self, error: BaseException | None) -> None:
        """Notes what has ended the job, where that is known for certain."""
        self._is_told, self._told = True, error

    def error(self) -> BaseException | None:
        """The exception that ended the job, if any."""
        return self._told if self._is_told else self._watch.error()

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):  # two threads may close at once
            _unclosed.remove(self)
        atexit.unregister(self._close)
        if self._finalizer:
            self._finalizer.cancel()

    def drain(self) -> None:
        try:
            with contextlib.suppress(Exception):  # closing meets it again, and raises it
                self._drain()
        except KeyboardInterrupt as error:
            self.tell(error)


class _LostExits:
    """Hands a `sys.exit()` that Python had to ignore to the open Reporters, which raise it again.

    A signal handler runs wherever the main thread happens to be. That may be a finalizer, or JAX's
    callback for the garbage collector, which no exception can leave. A job that was told to stop
    would then train on until it is killed.
    """

    def __init__(self, earlier_hook: Callable[[Any], object]) -> None:
        self._earlier_hook = earlier_hook

    def __call__(self, ignored: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and isinstance(ignored.exc_value, SystemExit):
            for hooks in _unclosed:
                hooks.failures.keep(ignored.exc_value)
        self._earlier_hook(ignored)


def _drain_all() -> None:
    for hooks in list(_unclosed):
        hooks.drain()


def _begin_exit() -> None:
    _drain_all()
    atexit.register(_drain_all)  # once other threads have ended; the newest hook runs first


# No public hook runs before thread pools are shut down. This one raises if exit has begun.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_begin_exit)  # type: ignore[attr-defined]
