"""Waits out a store's outage, but not a refusal that would only be repeated."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxmetrics.runs.buckets.stores import Url, http_status, required

_Answer = TypeVar("_Answer")

_PATIENCE_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 10
_LASTING_ERRORS = (PermissionError, FileNotFoundError, ValueError, TypeError, ImportError)
# A timeout, a conflict, too many requests, and the server's errors but for "not implemented".
_PASSING_STATUSES = (408, 409, 412, 416, 429, 499, 500, *range(502, 600))
# S3 answers an upload that was garbled on its way with status 400 and one of these codes.
_PASSING_S3_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch")

_gave_up_at: dict[Url, float] = {}  # by bucket, so that many runs do not each wait out one outage


def patiently(place: Path | Url, action: Callable[[], _Answer]) -> _Answer:
    """Repeats an action on a store until the store is back, or has been away for too long."""
    if isinstance(place, Path):
        return action()
    tenacity, bucket = required("tenacity"), Url(place.bucket)
    gave_up_lately = time.monotonic() - _gave_up_at.get(bucket, -math.inf) < _PATIENCE_SECONDS

    def warn(state: Any) -> None:
        if state.upcoming_sleep == _LONGEST_PAUSE_SECONDS:
            error = state.outcome.exception()
            warnings.warn(f"Waiting for {bucket}, which does not answer: {error!r}", stacklevel=1)

    def give_up(state: Any) -> None:
        _gave_up_at[bucket] = time.monotonic()
        raise state.outcome.exception()

    answer = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_exponential(0.25, _LONGEST_PAUSE_SECONDS),
        stop=tenacity.stop_after_delay(0 if gave_up_lately else _PATIENCE_SECONDS),
        before_sleep=warn,
        retry_error_callback=give_up,
    )(action)
    _gave_up_at.pop(bucket, None)
    return answer


def _may_pass(error: BaseException) -> bool:
    """Whether waiting can help. Once Python has begun to exit, clients cannot reconnect."""
    # Each client has classes of its own for missing credentials and for a malformed name.
    name, status = type(error).__name__, http_status(error)
    if isinstance(error, _LASTING_ERRORS) or "Credentials" in name or "Validation" in name:
        return False
    if not (isinstance(error, Exception) and threading.main_thread().is_alive()):
        return False
    is_garbled = any(code in str(error.__cause__) for code in _PASSING_S3_CODES)
    return status is None or status in _PASSING_STATUSES or is_garbled
