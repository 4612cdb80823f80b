"""Handlers for traces, which outlast another library's call of `logging.config`.

`dictConfig` and `fileConfig` close every handler, disable the loggers that the config does not
name, and remove the handlers of those that it does. The only sign of this is that handlers are
closed. So a handler of ours notes down our loggers' settings when it is closed in that way, and
they are put back the next time that a logger is used.
"""

import atexit
import dataclasses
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
    """Takes traces, and by itself discards them. It stays open when logging is configured anew."""

    def __init__(self) -> None:
        super().__init__(TRACE)

    def emit(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        if _is_reconfiguring():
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


def _is_reconfiguring() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "logging.config" for frame, _ in frames)


class _Watcher(logging.NullHandler):
    def close(self) -> None:
        for logger in _watched.values() if _is_reconfiguring() else ():
            handlers = [each for each in logger.handlers if isinstance(each, TraceHandler)]
            _noted.append((logger, logger.disabled, logger.level, handlers))


_noted: list[tuple[logging.Logger, bool, int, list[TraceHandler]]] = []
_watched: dict[str, logging.Logger] = {}
_watchers = [_Watcher()]  # `logging` holds handlers only weakly


def watch(logger: logging.Logger) -> None:
    _watched[logger.name] = logger


def restore() -> None:
    """Undoes what a config did to the watched loggers' traces. The handlers it gave them stay."""
    while _noted:
        logger, disabled, level, handlers = _noted.pop()
        logger.disabled = disabled
        if level and not 0 < logger.level <= level:
            logger.setLevel(level)
        for handler in handlers:
            logger.addHandler(handler)
        _watchers[0] = _Watcher()
