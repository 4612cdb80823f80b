"""Keeps large values out of a JSON Lines or CSV log, in files that its records name."""

import hashlib
import io
import re
import zipfile
from typing import Any

import numpy as np

from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.storage import Location

FOLDER_NAME = "metrics.arrays"

_NAME = re.compile(rf"{re.escape(FOLDER_NAME)}/[0-9a-f]+\.npz")
_MOST_PIXELS = 1024
_MOST_NUMBERS = 16_384  # these come with every report, which should not cost a file each
_WHOLE = "array"


def is_large(kind: str, value: np.ndarray | list[np.ndarray]) -> bool:
    """Whether a value would bloat its line."""
    if isinstance(value, list):
        has_pictures = any(item.ndim > 1 for item in value)
        return sum(item.size for item in value) > (_MOST_PIXELS if has_pictures else _MOST_NUMBERS)
    is_picture = kind in ("image", "video", "line", "confusion")
    return value.size > (_MOST_PIXELS if is_picture else _MOST_NUMBERS)


def attach_array(log: LogFile, value: np.ndarray | list[np.ndarray]) -> str:
    """Stores a value beside a log, and returns the file's name within the run's folder."""
    if isinstance(value, list) and len({item.shape for item in value}) > 1:
        members: dict[str, Any] = {str(number): item for number, item in enumerate(value)}
    else:
        members = {_WHOLE: value}
    file = io.BytesIO()
    np.savez_compressed(file, allow_pickle=False, **members)
    return _attach(log, file.getvalue(), "npz")


def attach_text(log: LogFile, text: str) -> str:
    return _attach(log, text.encode(errors="backslashreplace"), "txt")


def _attach(log: LogFile, data: bytes, suffix: str) -> str:
    name = f"{FOLDER_NAME}/{hashlib.sha256(data).hexdigest()[:20]}.{suffix}"
    log.attach(name, data)
    return name


def read(folder: Location, name: Any) -> np.ndarray | list[np.ndarray]:
    """The inverse of `attach_array`."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"expected a file in {FOLDER_NAME}, but found {name!r}")
    file = folder / name
    try:
        with np.load(io.BytesIO(file.read_bytes())) as members:
            return members[_WHOLE] if _WHOLE in members else list(members.values())
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{file} is missing. Copy the folder {FOLDER_NAME} along with the log. "
            "read_runs reads the scalars without it."
        ) from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise OSError(f"{file} is damaged ({error}). read_runs does not need it.") from error
