"""Waits out a store's outage, but not a refusal that would only be repeated."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from jaxmetrics.runs.storage import Location, http_status

_Answer = TypeVar("_Answer")

_PATIENCE_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 10
_LASTING_ERRORS = (PermissionError, FileNotFoundError, ValueError, TypeError, ImportError)
# Statuses below 500 are refusals, but for a timeout, a conflict, and too many requests.
_PASSING_STATUSES = (408, 409, 412, 416, 429, 499)
# S3 answers an upload that was garbled on its way with status 400 and one of these codes.
_PASSING_S3_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch")

_gave_up_at: dict[str, float] = {}  # by bucket, so that many runs do not each wait out one outage


def patiently(place: Location, action: Callable[[], _Answer]) -> _Answer:
    """Repeats an action on a store until the store is back, or has been away for too long."""
    if isinstance(place, Path):
        return action()
    bucket, start, pause = "/".join(str(place).split("/")[:3]), time.monotonic(), 0.25
    gave_up_lately = start - _gave_up_at.get(bucket, -math.inf) < _PATIENCE_SECONDS
    while True:
        try:
            answer = action()
        except Exception as error:
            if _is_lasting(error):
                raise
            if not threading.main_thread().is_alive():  # clients cannot reconnect during exit
                raise
            if gave_up_lately or time.monotonic() - start >= _PATIENCE_SECONDS:
                _gave_up_at[bucket] = time.monotonic()
                raise
            if pause == _LONGEST_PAUSE_SECONDS:
                warnings.warn(
                    f"Waiting for {bucket}, which does not answer: {error!r}", stacklevel=1
                )
        else:
            _gave_up_at.pop(bucket, None)
            return answer
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _is_lasting(error: Exception) -> bool:
    """Whether the store or its client refuses for a reason that waiting will not remove."""
    # Each client has classes of its own for missing credentials and for a malformed name.
    name = type(error).__name__
    if isinstance(error, _LASTING_ERRORS) or "Credentials" in name or "Validation" in name:
        return True
    status = http_status(error)
    if status is None or status in _PASSING_STATUSES:
        return False
    is_garbled = any(code in str(error.__cause__) for code in _PASSING_S3_CODES)
    return (status < 500 and not is_garbled) or status == 501
