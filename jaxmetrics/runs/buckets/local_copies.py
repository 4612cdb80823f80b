"""The copy of a bucket's log in a temporary folder.

It saves downloads, and it is what remains if the log cannot be uploaded. But clusters clean their
temporary folders, and fill them, so nothing depends on it and no failure to write it is an error.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from jaxmetrics.runs import storage


class LocalCopy:
    """The copy of one log. It counts as intact only while it has the log's size."""

    def __init__(self, name: str, text: bytes) -> None:
        self._name = name
        self._folder: Path | None = None
        self._path: Path | None = None
        self.replace(text)

    def open_if_intact(self, size: int) -> BinaryIO | None:
        """The open copy, if it holds the whole log."""
        with contextlib.suppress(OSError):
            if self._path:
                file = self._path.open("rb")
                if os.fstat(file.fileno()).st_size == size:
                    return file
                file.close()
        return None

    def append(self, data: bytes) -> None:
        """Adds to the copy. One that has missed some bytes stays too short to count as intact."""
        if self._path:
            with contextlib.suppress(OSError):
                storage.append(self._path, data)

    def replace(self, text: bytes) -> None:
        """Makes the copy intact again."""
        self.delete_beside(self._name)
        self._path = self.save_beside(self._name, text)

    def save_beside(self, name: str, data: bytes) -> Path | None:
        """Puts a file into the copy's folder. Returns its path, or None if that failed."""
        with contextlib.suppress(OSError):
            if self._folder is None or not self._folder.is_dir():
                self._folder = Path(tempfile.mkdtemp(prefix="jaxmetrics-"))
            path = self._folder / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            return path
        return None

    def delete_beside(self, name: str) -> None:
        """The inverse of `save_beside`."""
        if self._folder:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def delete(self) -> None:
        """Deletes the copy with its folder."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
