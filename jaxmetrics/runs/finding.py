"""Finds the logs under a folder, and reads each with the reader of its format."""

import collections
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from jaxmetrics.core.keys import join
from jaxmetrics.runs import outcomes, storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.formats import csv, events, jsonl
from jaxmetrics.runs.formats.csv_reader import DOWNLOAD, CsvReader, DownloadsReader
from jaxmetrics.runs.formats.events_reader import EventsReader
from jaxmetrics.runs.formats.jsonl_reader import JsonlReader, TrainerStateReader
from jaxmetrics.runs.logs import FORMATS, Log, Reader
from jaxmetrics.runs.storage import Entry, Location

_Answer = TypeVar("_Answer")

TRAINER_STATE = "trainer_state.json"  # Hugging Face's log
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_PROGRESS, _PROGRESS_STEPS = "progress.txt", ("TotalEnvInteracts", "Epoch")  # Spinning Up's
_MMENGINE_LOG = "scalars.json"
_MAIN_LOGS = (jsonl.FILE_NAME, csv.FILE_NAME)
_OUR_FILES = (*_MAIN_LOGS, "metrics.superseded.")
_NAMED_LOGS = (TRAINER_STATE, _PROGRESS, _MMENGINE_LOG)
_SUFFIXES = (".jsonl", ".csv")


class Source(NamedTuple):
    """The files of one run, as they were when they were found.

    Attributes:
        name: Its path from the root, which is empty for the root's own run.
        files: One file, a folder's event files, or TensorBoard's downloads of one run.
        listing: The entries of those files, of their parts and of the run's outcome.
        may_be_no_log: Whether it was found by its name alone, as any table would be.
        is_alone: Whether its files are read without regard to the others in their folder.
    """

    name: str
    files: list[Location]
    listing: list[Entry]
    may_be_no_log: bool = False
    is_alone: bool = False

    def our_lines(self) -> Iterator[bytes] | None:
        """The lines of its log, if the `Jsonl` writer wrote that."""
        if self._is_events or not isinstance(self.reader("step"), JsonlReader):
            return None
        text = self.despite_changes(lambda source: parts.joined(source.logs()[self.files[0]]))

        def lines() -> Iterator[bytes]:
            return (each for line in io.BytesIO(text) for each in line.splitlines(keepends=True))

        first = next((line for line in lines() if not jsonl.is_blank(line)), b"")
        return lines() if jsonl.is_ours(first) else None

    def read(self, step: str | Sequence[str]) -> Log:
        """Its numbers. Another tool's text log has its steps under the first name that it has."""

        def read_all(source: Source) -> Log:
            reader = source.reader(step)
            for log, its_parts in source.logs().items():
                for _, data in parts.blocks(its_parts):
                    reader.feed(log, data)
            return reader.take(at_end=True)

        return self.despite_changes(read_all)

    def reader(self, step: str | Sequence[str]) -> Reader:
        """A new reader for its format."""
        file, steps = self.files[0], (step,) if isinstance(step, str) else tuple(step)
        if not steps:
            raise ValueError("step is empty. Name the column that holds the steps.")
        if self._is_events:
            return EventsReader()
        if DOWNLOAD.fullmatch(file.name):
            return DownloadsReader()
        name = file.name.lower()  # a user's copy may be called `baseline_trainer_state.json`
        if name.endswith(TRAINER_STATE):
            return TrainerStateReader(file, steps)
        if name.endswith(_PROGRESS):
            return CsvReader(file, (*steps, *_PROGRESS_STEPS))
        return (CsvReader if name.endswith((".csv", ".tsv")) else JsonlReader)(file, steps)

    def logs(self) -> dict[Location, list[parts.Part]]:
        """The parts of its text log, or of each of its event files, oldest first."""
        if self._is_events:
            # Superseding shortens an event file's parts, so gaps between them are no damage.
            logs = events.logs_in(self.listing)
            return {log: parts.without_leftovers(each) for log, each in logs.items()}
        found = {entry.file: [parts.Part(0, entry)] for entry in self.listing}
        if deleted := [file for file in self.files if file not in found]:
            raise FileNotFoundError(f"{deleted[0]} has been deleted.")
        file = self.files[0]
        if file.name in _MAIN_LOGS:
            return {file: parts.whole(file, parts.parts_of(file, self.listing))}
        return {file: found[file] for file in self.files}

    def despite_changes(self, read: Callable[["Source"], _Answer]) -> _Answer:
        """Calls `read` with this source, and again with a newer one if its files have changed."""
        return parts.despite_changes(
            lambda listing: read(self._replace(listing=listing)), self.listing, self._list_again
        )

    @property
    def _is_events(self) -> bool:
        return events.is_event_file(self.files[0].name)

    def _list_again(self) -> list[Entry]:
        if self.is_alone:
            return list(filter(None, map(storage.entry_of, self.files)))
        return _entries_of(self.files[0].name, storage.list_entries(self.files[0].parent))


def find_sources(root: Location, *, recursive: bool = True) -> list[Source]:
    """The runs in a folder, or the one in a file."""
    if entry := storage.entry_of(root):
        if root.name in _MAIN_LOGS:
            return [Source("", [root], _entries_of(root.name, storage.list_entries(root.parent)))]
        return [Source("", [root], [entry], is_alone=True)]
    folders = collections.defaultdict(list)
    for entry in _entries(root) if recursive else storage.list_entries(root):
        inside = _path_from(root, entry.file)
        if not any(part.startswith(".") for part in inside.split("/")):
            folders[inside.rpartition("/")[0]].append(entry)
    _move_trainer_states_up(folders)
    own = folders.pop("", [])
    below = [source for name in sorted(folders) for source in _in_folder(name, folders[name])]
    # A folder of runs may have a log of its own, and a baseline's file beside it.
    return (_main_log("", own) + _other_logs("", own) if below else _in_folder("", own)) + below


def nothing_found(root: Location) -> FileNotFoundError:
    """The error for a folder with no log."""
    if not root.exists():
        return FileNotFoundError(f"There is no folder {root}.")
    return FileNotFoundError(
        f"{root} has no metrics.jsonl, and no other log. A writer makes its file with the first "
        f"record. {FORMATS}"
    )


def _in_folder(name: str, listing: list[Entry]) -> list[Source]:
    return _main_log(name, listing) or _other_logs(name, listing)


def _main_log(name: str, listing: list[Entry]) -> list[Source]:
    """Writers that share a folder hold the same run, so only the fullest format is read."""
    files = [entry.file for entry in listing]
    for found in (
        *([file for file in files if file.name == main] for main in _MAIN_LOGS),
        [file for file in files if events.is_event_file(file.name)],
    ):
        if found:
            return [Source(name, found, _entries_of(found[0].name, listing))]
    return []


def _entries_of(log: str, listing: list[Entry]) -> list[Entry]:
    """The entries of a folder that belong to a main log, or to all its event files."""

    def belongs(name: str) -> bool:
        if events.is_event_file(log):
            return events.is_event_file(name)
        return parts.log_name(name) == log

    return [x for x in listing if belongs(x.file.name) or x.file.name == outcomes.FILE_NAME]


def _other_logs(name: str, listing: list[Entry]) -> list[Source]:
    runs: dict[str, list[Entry]] = collections.defaultdict(list)
    tables = []
    for entry in listing:
        file = entry.file.name
        if download := DOWNLOAD.fullmatch(file):
            runs[join(name, "" if download["run"] == "." else download["run"])].append(entry)
        elif file.lower().endswith(_SUFFIXES) and not file.startswith(_OUR_FILES):
            tables.append(entry)
    named, is_the_only_log = list(runs.items()), len(tables) == 1 and not runs
    stems = collections.Counter(PurePosixPath(table.file.name).stem for table in tables)
    for table in tables:
        path = PurePosixPath(name, table.file.name)
        own_name = str(path if stems[path.stem] > 1 else path.with_suffix(""))
        named.append((name if name and is_the_only_log else own_name, [table]))
    for entry in listing:
        if entry.file.name == TRAINER_STATE:
            named.append((join(name, "trainer_state") if tables else name, [entry]))
        elif entry.file.name in (_PROGRESS, _MMENGINE_LOG) and not tables:
            named.append((name.removesuffix("/vis_data"), [entry]))
    return [
        Source(run, [entry.file for entry in entries], entries, may_be_no_log=True, is_alone=True)
        for run, entries in named
    ]


def _move_trainer_states_up(folders: dict[str, list[Entry]]) -> None:
    """Each of a Trainer's checkpoints has a copy of its log so far. They are one run, not many."""
    copies = collections.defaultdict(list)
    for name, listing in folders.items():
        parent, _, last = name.rpartition("/")
        if checkpoint := _TRAINER_CHECKPOINT.fullmatch(last):
            for entry in [x for x in listing if x.file.name == TRAINER_STATE]:
                listing.remove(entry)
                copies[parent].append((int(checkpoint[1]), entry))
    for name, found in copies.items():
        listing = folders.setdefault(name, [])
        if not any(entry.file.name == TRAINER_STATE for entry in listing):
            listing.append(max(found)[1])


def _path_from(root: Location, file: Location) -> str:
    if isinstance(root, Path) and isinstance(file, Path):
        return file.relative_to(root).as_posix()
    return str(file).removeprefix(f"{root}/")


def _may_be_read(name: str) -> bool:
    return (
        name.lower().endswith(_SUFFIXES)
        or parts.log_name(name) in (*_MAIN_LOGS, outcomes.FILE_NAME, *_NAMED_LOGS)
        or events.is_event_file(name)
    )


def _entries(root: Location) -> Iterator[Entry]:
    """Follows links, but reaches no folder twice: a link named `latest` is not another seed."""
    if not isinstance(root, Path):
        yield from storage.list_entries(root, recursive=True)
        return
    seen, starts = set(), [root] if root.is_dir() else []
    for start in starts:
        for folder, subfolders, names in os.walk(start, onerror=_raise_unless_deleted):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            starts += [link for name in subfolders if (link := Path(folder, name)).is_symlink()]
            files = (Path(folder, name) for name in sorted(filter(_may_be_read, names)))
            yield from filter(None, map(storage.entry_of, files))


def _raise_unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # a live job deletes its old checkpoints
        raise error
