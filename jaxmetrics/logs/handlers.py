"""Handlers for structured records."""

import dataclasses
import logging
import os

from jaxmetrics.logs.reconfiguring import LastingHandler
from jaxmetrics.results.record import Record, Writer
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


class WriterHandler(LastingHandler):
    """Gives each `trace` to a writer, and closes the writer when it is closed. Text is ignored.

    Args:
        writer: Anything with `write(record)` and `close()`.
        owner: The logger whose records have no run. Any other's run is that logger's name.
    """

    def __init__(self, writer: Writer, *, owner: str | None = None) -> None:
        if not all(callable(getattr(writer, method, None)) for method in ("write", "close")):
            raise TypeError(f"A writer needs write(record) and close(), but got {writer!r:.80}.")
        super().__init__(TRACE)
        self.writer: Writer | None = writer
        self._owner = owner

    def emit(self, record: logging.LogRecord) -> None:
        traced = getattr(record, "traced", None)
        if isinstance(traced, Traced) and self.writer is not None:
            run = None if record.name == self._owner else record.name
            try:
                self.writer.write(dataclasses.replace(traced.record, run=run))
            except Exception as error:
                traced.errors.append(error)

    def flush(self) -> None:
        if flush := getattr(self.writer, "flush", None):
            flush()

    def close(self) -> None:
        if self._stays_open():
            return
        writer, self.writer = self.writer, None
        super().close()
        if writer is not None:
            writer.close()


class TensorboardHandler(WriterHandler):
    """Writes each `trace` as TensorBoard events, in a subfolder of `log_dir` for each logger."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        super().__init__(TensorBoard(log_dir))
