"""Handlers for traces."""

import atexit
import dataclasses
import inspect
import logging
import multiprocessing
import os
import threading
import traceback

from jaxmetrics.results.record import Record, Writer
from jaxmetrics.runs.outcomes import ErrorWatch, tell_outcome
from jaxmetrics.writers.tensorboard import TensorBoard

TRACE = 15


@dataclasses.dataclass
class Traced:
    """What a `trace` adds to its `LogRecord`, as the attribute `traced`.

    Attributes:
        errors: What handlers raised. `trace` raises it once every handler has had its turn.
    """

    record: Record
    errors: list[Exception] = dataclasses.field(default_factory=list)


class TraceHandler(logging.Handler):
    """Takes traces, and by itself discards them.

    `logging.config` closes every handler, so this stays open when that is the caller.
    """

    def __init__(self) -> None:
        super().__init__(TRACE)

    def emit(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        callers = traceback.walk_stack(inspect.currentframe())
        if any(frame.f_globals.get("__name__") == "logging.config" for frame, _ in callers):
            atexit.register(self.close)  # `logging` forgets it
        else:
            super().close()
            self._finish()

    def _finish(self) -> None:
        """Writes what is left."""


class WriterHandler(TraceHandler):
    """Gives each `trace` to a writer, and closes the writer when it is closed. Text is ignored.

    The writer is then told that the job finished, unless an exception is being handled or has ended
    the program.

    Args:
        writer: Anything with `write(record)` and `close()`.
        owner: The logger whose records have no run. Any other's run is that logger's name.
    """

    def __init__(self, writer: Writer, *, owner: str | None = None) -> None:
        if not all(callable(getattr(writer, method, None)) for method in ("write", "close")):
            raise TypeError(f"A writer needs write(record) and close(), but got {writer!r:.80}.")
        super().__init__()
        self.writer: Writer | None = writer
        self._owner = owner
        self._errors = ErrorWatch()

    def emit(self, record: logging.LogRecord) -> None:
        traced = getattr(record, "traced", None)
        if isinstance(traced, Traced) and self.writer is not None:
            run = None if record.name == self._owner else record.name
            try:
                self.writer.write(dataclasses.replace(traced.record, run=run))
            except Exception as error:
                traced.errors.append(error)

    def flush(self) -> None:
        if self.writer is not None and hasattr(self.writer, "flush"):
            self.writer.flush()

    def _finish(self) -> None:
        writer, self.writer = self.writer, None
        if writer is None:
            return
        # `multiprocessing` swallows a child's exception, so its exit tells nothing.
        if threading.main_thread().is_alive() or not multiprocessing.parent_process():
            tell_outcome(writer, self._errors.error())
        writer.close()


class TensorboardHandler(WriterHandler):
    """Writes each `trace` as TensorBoard events, in a subfolder of `log_dir` for each logger."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        super().__init__(TensorBoard(log_dir))
