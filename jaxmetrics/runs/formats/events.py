"""TensorBoard's event files, as far as we write, resume and read them.

A file is a row of frames. Each holds one `Event` message between its size and its checksum. Every
writer starts a file of its own, and TensorBoard reads a folder's files in the order of their names.
"""

import contextlib
import functools
import io
import os
import re
import struct
import textwrap
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmetrics._extras import require
from jaxmetrics.runs import resuming, storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.storage import Location

# The event files that we make. In a bucket, each part of one is an event file too.
OUR_FILE = re.compile(r"events\.out\.tfevents\..*\.jaxmetrics(\.[0-9]+)?")

_HEAD = struct.Struct("<8sI")  # an event's size, and the checksum of that
_TAIL = struct.Struct("<I")  # the event's checksum
_LARGEST_CHECKED = 2**14  # checksums are computed in Python, which is too slow for pictures
_INDENT = "    "  # TensorBoard renders texts as Markdown, which leaves an indented block as it is


def is_event_file(name: str) -> bool:
    """Whether TensorBoard would read a file of this name."""
    return "tfevents" in name


def file_name() -> str:
    """The name of a new event file, which sorts after those of earlier writers."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}.jaxmetrics"


def encode(event: Any, origin_step: int | None = None) -> bytes:
    """An event's frame. `origin_step` is the report's step, for a copy made by `against=`."""
    # `EventFileWriter` only adds a thread to this, which can swallow a full disk's error.
    writer = _framing().RecordWriter(data := io.BytesIO())
    if origin_step is not None:
        # An event has no field for this, but readers pass over one that has only a step.
        marker = _event_class()(step=origin_step, wall_time=event.wall_time)
        writer.write(marker.SerializeToString())
    writer.write(event.SerializeToString())
    return data.getvalue()


def text_fields(text: str) -> dict[str, Any]:
    """The fields of a summary's value that shows a text."""
    return {
        "tensor": {"dtype": "DT_STRING", "string_val": [textwrap.indent(text, _INDENT).encode()]},
        "metadata": {"plugin_data": {"plugin_name": "text"}},
    }


def text_in(value: Any) -> str:
    """The inverse of `text_fields`."""
    text = b"".join(value.tensor.string_val).decode(errors="replace")
    return "".join(line.removeprefix(_INDENT) for line in text.splitlines(keepends=True))


class Frames:
    """Splits the bytes of one event file into events, as the bytes arrive.

    Args:
        file: The file's name, for messages.
        checks: Whether to look for damage, as a reader does. If not, every byte is kept.

    Attributes:
        unfinished: The bytes after the last whole frame.
    """

    def __init__(self, file: Location, *, checks: bool = True) -> None:
        self.unfinished = b""
        self._file, self._checks, self._position = file, checks, 0
        self._is_ours = bool(OUR_FILE.fullmatch(file.name))
        self._origin_step: int | None = None
        self._has_warned = False

    def events(self, data: bytes) -> Iterator[tuple[bytes, Any, int | None]]:
        """Each frame that `data` completes, with its event and, for a copy, its `origin_step`."""
        data, start = self.unfinished + data, 0
        # Zeros are what some file systems leave after a power cut.
        while len(head := data[start : start + _HEAD.size]) == _HEAD.size and any(head):
            end = start + _HEAD.size + self._size_in(head) + _TAIL.size
            if end > len(data):
                break
            frame, start = data[start:end], end
            event, origin_step = self._event_in(frame), self._origin_step
            self._position += len(frame)
            is_marker = self._is_ours and not event.WhichOneof("what")
            self._origin_step = event.step if is_marker else None
            yield frame, event, origin_step
        self.unfinished = data[start:]
        if self._checks and len(head) == _HEAD.size and not any(head):
            self._stop_at_zeros()

    def _stop_at_zeros(self) -> None:
        """Warns if events follow, since there is no telling where the next one starts."""
        if self.unfinished.strip(b"\0") and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._file} has a gap of zeros after byte {self._position:,}, as a power cut "
                "can leave. The events after it are left out.",
                stacklevel=1,
            )
        self.unfinished = self.unfinished[: _HEAD.size]

    def _size_in(self, head: bytes) -> int:
        size, checksum = _HEAD.unpack(head)
        if _size_checksum(size) != checksum:
            raise self._damage(_HEAD.size)
        return int.from_bytes(size, "little")

    def _event_in(self, frame: bytes) -> Any:
        body, (checksum,) = frame[_HEAD.size : -_TAIL.size], _TAIL.unpack(frame[-_TAIL.size :])
        is_checked = self._checks and len(body) <= _LARGEST_CHECKED
        if is_checked and _framing().masked_crc32c(body) != checksum:
            raise self._damage(len(frame))
        try:
            return _event_class().FromString(body)
        except required("google.protobuf.message").DecodeError as error:
            raise self._damage(len(frame)) from error

    def _damage(self, length: int) -> ValueError:
        return ValueError(
            f"{self._file} is damaged before byte {self._position + length:,}, or is not a "
            "TensorBoard event file."
        )


def prepare(log: LogFile) -> resuming.Reached:
    """Begins a new event file, and tells how far the earlier ones reach."""
    folder = log.location.parent

    def join_parts() -> None:  # so that restarts do not pile up files
        for its_parts in logs_in(storage.list_entries(folder)).values():
            parts.join_neighbours(its_parts)

    with contextlib.suppress(PermissionError):  # a job that may not delete can still write
        patiently(folder, join_parts)
    reached = resuming.repaired(files_in(folder))
    log.append(encode(_event_class()(wall_time=int(time.time()), file_version="brain.Event:2")))
    return reached


def files_of(log: LogFile) -> list[resuming.StoredFile]:
    """The event files that we wrote before this one."""
    return files_in(log.location.parent, but=log.location.name)


def files_in(folder: Location, but: str = "") -> list[resuming.StoredFile]:
    """Our event files in a folder. What is superseded goes to ones that TensorBoard does not read.

    TensorBoard's own restart event will not do. The default loader ignores it, and the Python
    loaders purge by each event's step, which is wrong for curves on another scale.
    """
    return [
        resuming.StoredFile(
            functools.partial(_pieces, entry.file),
            functools.partial(_replace, entry.file),
            entry.file.with_name(entry.file.name.replace("tfevents", "superseded")),
        )
        for entry in patiently(folder, lambda: storage.list_entries(folder))
        if OUR_FILE.fullmatch(entry.file.name) and parts.log_name(entry.file.name) != but
    ]


def logs_in(listing: list[storage.Entry]) -> dict[Location, list[parts.Part]]:
    """The event files in a folder's listing, oldest first, each with its parts."""
    logs: dict[Location, list[parts.Part]] = {}
    for entry in listing:
        if is_event_file(entry.file.name):
            is_ours = OUR_FILE.fullmatch(entry.file.name)
            log, part = parts.split(entry) if is_ours else (entry.file, parts.Part(0, entry))
            logs.setdefault(log, []).append(part)
    return logs


def _replace(file: Location, chunks: Iterable[bytes]) -> None:
    data = b"".join(chunks)
    patiently(file, lambda: storage.replace(file, [data]))


def _pieces(file: Location) -> Iterator[resuming.Piece]:
    frames, marker, position = Frames(file, checks=False), b"", 0
    try:
        for data in _blocks(file, 0):
            for frame, event, origin_step in frames.events(data):
                if not event.WhichOneof("what"):  # it belongs to the next event
                    marker += frame
                    continue
                step = event.step if origin_step is None else origin_step
                tags = [value.tag for value in event.summary.value]
                only = functools.partial(_with_only, event, origin_step)
                yield resuming.Piece(marker + frame, step if tags else resuming.KEEP, tags, only)
                marker, position = b"", position + len(marker + frame)
    except ValueError:  # old damage must not stop new records
        yield resuming.Piece(b"".join(_blocks(file, position)), resuming.KEEP)
    else:
        if marker or frames.unfinished:
            yield resuming.Piece(marker + frames.unfinished, resuming.TORN)


def _blocks(file: Location, start: int) -> Iterable[bytes]:
    def read() -> Iterator[bytes]:
        entry = storage.entry_of(file)
        return (data for _, _, data in storage.read_blocks([(entry, start)] if entry else []))

    # A file on a disk may have gigabytes of videos, while a bucket's parts are bounded.
    return read() if isinstance(file, Path) else patiently(file, lambda: list(read()))


def _with_only(event: Any, origin_step: int | None, tags: Collection[str]) -> bytes:
    values = [value for value in event.summary.value if value.tag in tags]
    cut = _event_class()(step=event.step, wall_time=event.wall_time, summary={"value": values})
    return encode(cut, origin_step)


@functools.lru_cache(maxsize=4096)
def _size_checksum(size: bytes) -> int:
    return _framing().masked_crc32c(size)


@functools.cache
def _event_class() -> Any:
    return required("tensorboard.compat.proto.event_pb2").Event


@functools.cache
def _framing() -> Any:
    return required("tensorboard.summary.writer.record_writer")


def required(module: str) -> Any:
    """A module that comes with the `tensorboard` package."""
    return require(module, install="tensorboard", purpose="Reading TensorBoard's event files")
