"""Finds loggers, and gives them their handlers."""

import contextlib
import copyreg
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable

from jaxmetrics.logs.handlers import TRACE, TraceHandler, WriterHandler
from jaxmetrics.logs.logger import Logger
from jaxmetrics.logs.pickles import PickleHandler
from jaxmetrics.results.record import Writer
from jaxmetrics.runs.folders import local_folder
from jaxmetrics.writers.jsonl import Jsonl
from jaxmetrics.writers.tensorboard import TensorBoard

_DEFAULT_NAME = "main"
_CLOCK = "%H:%M:%S"
_LINE = "%(asctime)s %(levelname)s %(name)s: %(message)s"

_lock = threading.RLock()
_loggers: dict[str, Logger] = {}
_handlers: dict[str, list[logging.Handler]] = {}  # those that `init` made, the latest call last


def getLogger(name: str | None = None) -> Logger:
    """The logger of a name, by default that of the latest `init`.

    `"dqn.train"` uses the handlers of `"dqn"`, but has metrics and structured records of its own.
    """
    with _lock:
        if name is None:
            if not _handlers:  # text needs no `init`, but a trace must not be discarded unasked
                log = init(_DEFAULT_NAME)
                log.removeHandler(_handlers[_DEFAULT_NAME].pop())
            return _loggers[next(reversed(_handlers))]
        if not isinstance(name, str) or name in ("", "root"):
            raise ValueError(f"A logger needs a name of its own, such as 'dqn', but got {name!r}.")
        if name not in _loggers:
            _loggers[name] = Logger(logging.getLogger(name))
        return _loggers[name]


def getRootLogger() -> Logger:
    """RLog's name for `getLogger()`."""
    return getLogger()


# Like a standard logger, it is pickled and copied as its name.
copyreg.pickle(Logger, lambda log: (getLogger, (log.name,)))


def init(
    name: str,
    path: str | os.PathLike[str] | None = None,
    *,
    tensorboard: bool = False,
    pickle: bool = False,
    writers: Iterable[Writer] = (),
    level: int | str = logging.INFO,
    resume_step: int | None = None,
    relative_time: bool = False,
    datefmt: str | None = None,
    prefix: str | None = None,
    timestamp: object = None,
) -> Logger:
    """Sets up a logger and its children. A second call replaces the first one's handlers.

    Args:
        name: The logger's name.
        path: A folder for `log.log` and `metrics.jsonl`. A child's records go in a subfolder.
        tensorboard: Also write event files there.
        pickle: Also write `<logger name>.pkl` there, in RLog's layout.
        writers: More destinations for traces. They are closed with the handlers.
        level: The lowest level of text that the console and `log.log` show.
        resume_step: As for `Jsonl` and `TensorBoard`.
        relative_time: Start each line of text with the time since the program began.
        datefmt: How to show the time, as for `time.strftime`.
        prefix: Text to put ahead of each line.
        timestamp: As for `PickleHandler`.
    """
    if path is None and (tensorboard or pickle or resume_step is not None):
        raise ValueError("tensorboard, pickle and resume_step need a folder. Pass path= too.")
    with _lock:
        log, writers = getLogger(name or ""), list(writers)
        formatter = functools.partial(_Formatter, prefix or "", relative_time)
        text: list[logging.Handler] = _console(formatter(datefmt or _CLOCK))
        text[0].setLevel(level)  # a bad level is refused before any file is made
        structured: list[logging.Handler] = []
        if path is not None:
            folder = local_folder(path)
            folder.mkdir(parents=True, exist_ok=True)
            writers.append(Jsonl(folder, resume_step=resume_step))
            if tensorboard:
                writers.append(TensorBoard(folder, resume_step=resume_step))
            if pickle:
                structured.append(PickleHandler(folder, timestamp))
            file = logging.FileHandler(
                folder / "log.log", encoding="utf-8", errors="backslashreplace", delay=True
            )
            file.setFormatter(formatter(datefmt))
            text.append(file)
        distinct = {id(writer): writer for writer in writers}
        structured += [WriterHandler(writer, owner=name) for writer in distinct.values()]
        for handler in text:
            handler.setLevel(level)
            handler.addFilter(lambda record: not hasattr(record, "traced"))

        logging.addLevelName(TRACE, "TRACE")
        old = _handlers.pop(name, [])
        _handlers[name] = text + (structured or [TraceHandler()])
        for handler in _handlers[name]:
            log.logger.addHandler(handler)
        log.logger.setLevel(max(1, min(TRACE, text[0].level)))
        log.logger.propagate = False  # or the root's handlers would repeat each line
        for handler in old:
            if isinstance(handler, WriterHandler) and id(handler.writer) in distinct:
                handler.writer = None  # it lives on in its new handler
        _remove(log.logger, old)
        return log


def close() -> None:
    """Closes and removes all the handlers that `init` made. A normal exit does so too."""
    with _lock, contextlib.ExitStack() as stack:
        while _handlers:
            name, handlers = _handlers.popitem()
            logger = logging.getLogger(name)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True
            stack.callback(_remove, logger, handlers)


def _remove(logger: logging.Logger, handlers: list[logging.Handler]) -> None:
    with contextlib.ExitStack() as stack:
        for handler in handlers:
            logger.removeHandler(handler)
            stack.callback(handler.close)


class _Formatter(logging.Formatter):
    def __init__(self, prefix: str, is_relative: bool, datefmt: str | None) -> None:
        super().__init__(prefix.replace("%", "%%") + _LINE, datefmt)
        self._is_relative = is_relative

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        if not self._is_relative:
            return super().formatTime(record, datefmt)
        hours, seconds = divmod(int(record.relativeCreated / 1000), 3600)
        return f"{hours:02}:{time.strftime('%M:%S', time.gmtime(seconds))}"


def _console(formatter: logging.Formatter) -> list[logging.Handler]:
    out, errors = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    out.addFilter(lambda record: record.levelno < logging.WARNING)
    errors.addFilter(lambda record: record.levelno >= logging.WARNING)
    for handler in (out, errors):
        handler.setFormatter(formatter)
    return [out, errors]
