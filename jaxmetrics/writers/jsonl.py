"""The JSON Lines writer: the complete log, which `read_run` reads back."""

import os
from collections.abc import Iterator
from pathlib import Path

from jaxmetrics.core.record import Record
from jaxmetrics.writers import files, json_format
from jaxmetrics.writers.folders import output_folder, run_folder


class Jsonl:
    """Appends one line for each record to `metrics.jsonl`, with every kind of result in full.

    Each line reaches the operating system before `write` returns, so it survives `kill -9`.

    Args:
        folder: Where the file goes. Each seed or named run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its records past this step move to `metrics.superseded.jsonl`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, resume_step: int | None = None) -> None:
        self._resume_step = files.check_resume_step(resume_step)
        self._folder = output_folder(folder)
        self._paths: dict[int | str | None, Path] = {}

    def write(self, record: Record) -> None:
        """Appends the record to its run's file."""
        if record.run not in self._paths:
            self._paths[record.run] = self._open(record)
        files.append(self._paths[record.run], json_format.encode(record))

    def close(self) -> None:
        """Does nothing, since no file stays open between records."""

    def _open(self, first: Record) -> Path:
        path = run_folder(self._folder, first.run) / json_format.FILE_NAME
        if path.is_file() and path.stat().st_size:
            files.reopen(path, _rows, self._resume_step, first)
            if _lacks_last_newline(path):
                files.append(path, b"\n")
        return path


def _rows(path: Path) -> Iterator[files.Piece]:
    with path.open("rb") as file:
        for number, data in enumerate(file, 1):
            try:
                line = json_format.decode(data, f"Line {number} of {path}")
                step: float = line.step if line.origin_step is None else line.origin_step
            except json_format.NewerFormatError:
                raise
            except ValueError:
                # Old damage must not stop new records. It stays, for `read_run` to point out.
                step = files.TORN if json_format.is_torn(data) else files.KEEP
            yield files.Piece(data if data.endswith(b"\n") else data + b"\n", step)


def _lacks_last_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() not in (b"", b"\n")
