"""Keeps a second process from writing a run on a disk.

The operating system's lock ends with its process, so a restart after a kill needs no cleaning up.
A lock needs an open file, though, and one process may write thousands of runs. So a process locks
one file in its writer's folder, and each of its runs gets an empty mark that names that file. Marks
are made before others are looked for, so of two rivals at least one sees the other.
"""

import contextlib
import os
import threading
import uuid
from pathlib import Path

import filelock

_LOCK, _MARK = ".metrics.lock.", ".metrics.writer."
_TOKEN = uuid.uuid4().hex
_PATIENCE_SECONDS = 0.2  # a third process may hold a dead one's lock, just to test it

_counting = threading.Lock()


def _after_fork() -> None:
    global _counting
    _counting = threading.Lock()  # a thread that the child lacks may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class RunInUseError(PermissionError):
    """Another process writes the run."""


class Lock:
    """This process's hold on a run's folder. Where files cannot be locked, it keeps no one out.

    Args:
        folder: The run's folder, with links resolved.
        is_subfolder: Whether the writer made the folder for one of its runs.

    Raises:
        RunInUseError: Another process holds the folder.
    """

    def __init__(self, folder: Path, is_subfolder: bool) -> None:
        name = f"{_TOKEN}-{os.getpid()}"
        self._mark = folder / f"{_MARK}{name}"
        self._lock = _lock_at((folder.parent if is_subfolder else folder) / f"{_LOCK}{name}")
        with contextlib.suppress(OSError):  # it has no locks, or else the first record will raise
            folder.mkdir(parents=True, exist_ok=True)
            with _counting:
                self._lock.acquire()  # once for each run, which filelock counts
            self._mark.touch()
        if any(_is_alive(mark) for mark in folder.glob(f"{_MARK}*") if mark != self._mark):
            self.release()
            raise RunInUseError(
                f"Another process is writing the run in {folder}. Give each job its own folder or "
                "run=, or stop the other job first."
            )

    def release(self) -> None:
        """Lets other processes write the run."""
        with _counting, contextlib.suppress(OSError):
            self._lock.release()
            if not self._lock.is_locked:
                Path(self._lock.lock_file).unlink(missing_ok=True)
            self._mark.unlink()


def _lock_at(path: Path) -> filelock.BaseFileLock:
    # A soft lock would outlive a job that was killed on another machine.
    return filelock.FileLock(path, thread_local=False, is_singleton=True, fallback_to_soft=False)


def _is_alive(mark: Path) -> bool:
    """Whether a mark's process still holds its lock. If not, the files of both are deleted."""
    name = _LOCK + mark.name.removeprefix(_MARK)
    for path in filter(Path.exists, (mark.parent / name, mark.parent.parent / name)):
        try:
            with _lock_at(path).acquire(_PATIENCE_SECONDS):
                path.unlink()
        except filelock.Timeout:
            return True
        except OSError:  # this file system has no locks
            pass
    with contextlib.suppress(OSError):
        mark.unlink()
    return False
