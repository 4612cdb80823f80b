"""A log in a bucket, which cannot be appended to, and may be away or have a rival writer.

At any time, the log is what the bucket holds up to byte `_sent`, followed by `_unsent` in memory.
A timer uploads those bytes as a new part (see `parts`), and small parts are joined as they pile up.

An upload first lists the folder, to see that the run is still ours (see `claims`) and that the
bucket holds what we believe. It then writes, on the condition that the file is still as listed.
Last it lists again, since a job that took over meanwhile may have missed the write. Any of these
steps may fail, or succeed without telling, and the upload can then simply be repeated.
"""

import atexit
import contextlib
import functools
import io
import os
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.buckets.claims import Claim
from jaxmetrics.runs.buckets.local_copies import LocalCopy
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.buckets.parts import Part
from jaxmetrics.runs.buckets.stores import ChangedError, Url
from jaxmetrics.runs.locks import RunInUseError
from jaxmetrics.runs.storage import Location

# TensorBoard's Python loader, which reads all stores but Google's, stops for good if the file that
# it is following is deleted. So the newest parts of an event file are not joined. With an upload
# every 15 seconds, TensorBoard may then fall a minute behind.
_PARTS_LEFT_TO_TENSORBOARD = 5


class RemoteLogFile:
    """A `LogFile` in a bucket.

    Args:
        url: The file.
        claim: This process's claim to the file's folder.
        upload_seconds: How long new bytes wait for others to join them.
        is_text: Whether to go on from the file that is there, and to leave it in one piece on
            `close`. Otherwise it is a new event file.
    """

    def __init__(self, url: Url, claim: Claim, upload_seconds: float, *, is_text: bool) -> None:
        text = patiently(url, lambda: parts.read_log(url)) if is_text else b""
        self.location: Location = url
        self.is_closed = False
        self._claim, self._upload_seconds, self._is_text = claim, upload_seconds, is_text
        self._parts_left = 0 if is_text or url.is_at_google else _PARTS_LEFT_TO_TENSORBOARD
        self._copy = LocalCopy(url.name, text)
        self._sent, self._sent_checksum, self._unsent = len(text), zlib.crc32(text), bytearray()
        self._size_at_start = len(text)
        self._attachments: dict[str, bytes] = {}
        self._is_rewritten = False  # if so, `_unsent` is the whole log, and replaces the bucket's
        self._stored: list[Part] | None = None  # as listed after the last upload
        self._has_written = self._is_unconfirmed = False
        self._has_warned_of_outage = self._has_warned_of_parts = False
        self._takeover: RunInUseError | None = None
        self._timer: threading.Timer | None = None
        self._lock, self._uploading = threading.RLock(), threading.Lock()
        self._process = os.getpid()
        atexit.register(self.close, waits=False)

    @property
    def size(self) -> int:
        with self._lock:
            return self._sent + len(self._unsent)

    def open(self) -> BinaryIO:
        with self._lock:
            file = self._copy.open_if_intact(self.size)
        return file or io.BytesIO(patiently(self.location, self._restore_copy))

    def append(self, data: bytes) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{self.location} belongs to the process that this one was forked from. Give this "
                "process a run or a folder of its own."
            )
        with self._lock:
            self._copy.append(data)
            self._unsent += data
            if self._takeover is not None:
                raise self._failure(self._takeover)
            self._schedule()

    def replace(self, chunks: Iterable[bytes]) -> None:
        text = b"".join(chunks)
        with self._uploading, self._lock:
            self._copy.replace(text)
            self._rewrite(text)

    def attach(self, name: str, data: bytes) -> None:
        with self._lock:
            self._copy.save_beside(name, data)
            self._attachments[name] = data

    def flush(self, *, waits: bool = True) -> None:
        if os.getpid() != self._process:
            return
        try:
            for is_first_pass in (True, False):  # a join that failed leaves the log unconfirmed
                upload = functools.partial(self._upload, is_first_pass)
                patiently(self.location, upload) if waits else upload()
        except Exception as error:
            if isinstance(error, RunInUseError):
                self._takeover = error
            raise self._failure(error) from error

    def close(self, *, waits: bool = True) -> None:
        if self.is_closed or os.getpid() != self._process:  # a forked child inherits the exit hook
            return
        try:
            self.flush(waits=waits)
            if self._stored and len(self._stored) > 1 + self._parts_left:
                with self._uploading, self._tidying():
                    self._join_all()
                self.flush(waits=waits)
        except RunInUseError:
            self._stop()  # trying again would not help
            raise
        self._stop()
        self._copy.delete()

    def _stop(self) -> None:
        with self._uploading, self._lock:
            self.is_closed = True
            if self._timer is not None:
                self._timer.cancel()
        atexit.unregister(self.close)

    def _failure(self, error: Exception) -> OSError:
        """An error that tells where the records are."""
        with self._lock:
            if file := self._copy.open_if_intact(self.size):
                file.close()
                where = f" The whole file is in {file.name}."
            else:
                path = self._copy.save_beside(f"unsent.{self.location.name}", bytes(self._unsent))
                where = f" The records that were not uploaded are in {path}." if path else ""
        if isinstance(error, RunInUseError):
            return RunInUseError(f"{error}{where}")
        return OSError(f"Could not upload {self.location} ({error!r}).{where}")

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._upload_seconds, self._upload_when_due)
            self._timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is exiting, and `close` is to come
                self._timer.start()

    def _upload_when_due(self) -> None:
        with self._lock:
            self._timer = None
        try:
            self.flush(waits=False)
            self._has_warned_of_outage = False
        except RunInUseError as error:  # the next record raises it
            warnings.warn(str(error), stacklevel=1)
        except OSError as error:
            with self._lock:
                self._schedule()
            if not self._has_warned_of_outage:
                self._has_warned_of_outage = True
                warnings.warn(f"{error} Trying again.", stacklevel=1)

    def _upload(self, is_first_pass: bool) -> None:
        with self._uploading:
            has_work = (
                (is_first_pass and self._unsent) or self._is_rewritten or self._is_unconfirmed
            )
            if self.is_closed or not has_work:
                return
            stored = self._listed_parts()
            self._reconcile(stored)
            with self._lock:
                start, data, attachments = self._sent, bytes(self._unsent), dict(self._attachments)
            for name, contents in attachments.items():
                storage.replace(self.location.parent / name, [contents])
                with self._lock:
                    del self._attachments[name]
                    self._copy.delete_beside(name)
            self._is_unconfirmed = True
            if self._is_rewritten:
                stored = self._make_way(stored, len(data))
            if self._is_rewritten or data:
                listed = next((part.entry for part in stored if part.start == start), None)
                storage.replace_if_unchanged(parts.part(self.location, start), data, listed)
            with self._lock:
                self._has_written, self._is_rewritten = True, False
                self._count_as_sent(data)
            self._stored = self._listed_parts(just_sent=start)
            self._is_unconfirmed = False
            if is_first_pass:
                with self._tidying():
                    parts.tidy(self._stored, self._parts_left)

    def _listed_parts(self, just_sent: int = 0) -> list[Part]:
        """The log's parts as they are now. It raises if the run is no longer ours."""
        listing = self._claim.list_folder()
        stored = parts.parts_of(self.location, listing)
        try:
            self._claim.check(listing)
        except RunInUseError:
            if just_sent > parts.end_of(parts.unbroken(stored)):  # it would look like damage
                parts.part(self.location, just_sent).unlink(missing_ok=True)
            raise
        return stored

    def _reconcile(self, stored: list[Part]) -> None:
        """Decides to send the whole log, unless the bucket holds just what we have sent."""
        kept = parts.unbroken(stored)
        end = parts.end_of(kept)
        is_sound = not any(part.start > end for part in stored)
        is_first_try = not (self._has_written or self._is_unconfirmed)
        if is_first_try and self._claim.is_late and end != self._size_at_start:
            raise self._written_by_another_job()
        if self._is_text and self._claim.took_over and not self._has_written:
            # A changed first part makes any conditional write that the old job has under way fail.
            is_sound = False
        if is_sound and end > self._sent and not self._is_rewritten:
            extra = b"".join(data for _, data in parts.blocks(kept, self._sent))
            with self._lock:
                if self._unsent.startswith(extra):
                    self._count_as_sent(extra)  # our own upload, whose answer was lost
        with self._lock:
            if not self._is_rewritten and not (is_sound and end == self._sent):
                # After a takeover, more bytes are the old job's last upload, of which it is told.
                # Otherwise their writer made no claim, and cannot be told.
                if is_sound and end > self._sent and not self._claim.took_over:
                    raise self._written_by_another_job()
                file = self._copy.open_if_intact(self.size)
                with file or io.BytesIO(self._restore_copy()) as text:
                    self._rewrite(text.read())

    def _written_by_another_job(self) -> RunInUseError:
        return RunInUseError(
            f"Another job has written to {self.location} since this one began. Give each job its "
            "own folder or run=."
        )

    def _make_way(self, stored: list[Part], size: int) -> list[Part]:
        """Removes the parts that could, after a crash, pass for the sequel of a shorter log."""
        if not any(part.start and part.start >= size for part in stored):
            return stored
        parts.join(parts.unbroken(stored), stored)
        return self._listed_parts()

    def _join_all(self) -> None:
        stored = self._listed_parts()
        whole = parts.whole(self.location, stored)
        if self._is_text:
            parts.join(whole, stored)
        else:  # TensorBoard keeps every file open, and a sweep has many runs
            parts.join_neighbours(whole[: max(0, len(whole) - self._parts_left)])

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        """The log is whole in any number of parts, so a failure to join them is no error."""
        try:
            yield
        except (ChangedError, FileNotFoundError, RunInUseError):
            pass  # the parts are another job's now, as any further upload will find
        except Exception as error:
            self._is_unconfirmed = True  # a store may have emptied the part that it was to replace
            if not self._has_warned_of_parts:
                self._has_warned_of_parts = True
                message = f"{self.location} stays in parts for now: {error!r}"
                warnings.warn(message, stacklevel=1)

    def _restore_copy(self) -> bytes:
        """The whole log, put together from the bucket and from memory."""
        with self._lock:
            sent = parts.read_log(self.location)[: self._sent] if self._sent else b""
            if zlib.crc32(sent) != self._sent_checksum:
                raise RunInUseError(
                    f"{self.location} was changed by another job, or deleted, while this job was "
                    "writing it. Give each job its own folder or run=."
                )
            text = sent + self._unsent
            self._copy.replace(text)
            return text

    def _rewrite(self, text: bytes) -> None:
        self._sent, self._sent_checksum, self._unsent = 0, 0, bytearray(text)
        self._is_rewritten = True

    def _count_as_sent(self, data: bytes) -> None:
        self._sent += len(data)
        self._sent_checksum = zlib.crc32(data, self._sent_checksum)
        del self._unsent[: len(data)]
