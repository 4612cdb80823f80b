"""Opens, lists and replaces files, on the local disk or at any URL that fsspec knows.

A `Location` is a `Path` or a `Url`, and the functions here take either.
"""

import contextlib
import errno
import json
import os
import re
import stat
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jaxmetrics.runs.buckets import stores
from jaxmetrics.runs.buckets.stores import ChangedError, Url

_Content = TypeVar("_Content")

# `Path("s3://b/run")` leaves one slash. Any other name that ends in a colon is a local folder.
_SCHEMES = "s3a?|gc?s|az|abfss?|adl|hdfs|hf|oci|oss|s?ftp|https?|memory"
_PATH_OF_URL = re.compile(rf"\A({_SCHEMES}):[/\\](?![/\\])")
_URL_INSIDE_PATH = re.compile(rf"/({_SCHEMES}):/")
_BLOCK_SIZE = 2**23
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")  # Google's, S3's, others'
_MOUNT_ERRORS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)  # for an append or a rename

Location = Path | Url


def locate(path: str | os.PathLike[str] | Url) -> Location:
    """What a user's path or URL names. Nothing is contacted or created."""
    if isinstance(path, Url):
        return path
    text = str(path) if "://" in str(path) else os.fspath(path)  # epath and upath are URLs
    text = _PATH_OF_URL.sub(r"\1://", re.sub(r"\Afile:(//)?(?=/)", "", text))
    if "://" in text:
        Url(text).system_class()
        return Url(text.rstrip("/"))
    found = _URL_INSIDE_PATH.search(text)
    if found:
        raise ValueError(
            f"{text!r} looks like a {found[1]}:// URL that was joined to a local folder, as "
            "Path.absolute() does. Pass the URL itself, as a string."
        )
    return Path(text).expanduser()


class Entry(NamedTuple):
    """A file as a listing showed it. Its `version` changes whenever its contents do."""

    file: Location
    size: int
    version: str


class NewerFormatError(ValueError):
    """A file was written in a format that this release does not know."""

    def __init__(self, place: str, version: int, known: int) -> None:
        super().__init__(
            f"{place} has format version {version}, but this release of jaxmetrics knows only "
            f"versions up to {known}. Upgrade jaxmetrics."
        )


def entry_of(file: Location) -> Entry | None:
    """The entry of one file, or None if there is no such file."""
    try:
        if isinstance(file, Url):
            system, path = file.connect()
            info = system.info(path)
            return _remote_entry(file, info) if info["type"] == "file" else None
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    version = f"{status.st_ino}-{status.st_mtime_ns}"
    return Entry(file, status.st_size, version) if stat.S_ISREG(status.st_mode) else None


def list_entries(folder: Location, *, recursive: bool = False) -> list[Entry]:
    """The files in a folder, sorted. A folder that does not exist has none."""
    if isinstance(folder, Path):
        paths = folder.rglob("*") if recursive else folder.glob("*")
        return sorted(filter(None, map(entry_of, paths)))
    system, root = folder.connect()
    try:
        found = system.find(root, detail=True).values() if recursive else system.ls(root, True)
    except FileNotFoundError:
        return []
    inside = root.rstrip("/") + "/"
    return sorted(
        _remote_entry(folder / info["name"].removeprefix(inside), info)
        for info in found
        if info["type"] == "file" and info["name"].startswith(inside) and info["name"][-1] != "/"
    )


def subfolders(folder: Location) -> list[Location]:
    """The folders in a folder, which need not exist."""
    if isinstance(folder, Path):
        return [path for path in folder.glob("*") if path.is_dir()]
    system, root = folder.connect()
    with contextlib.suppress(FileNotFoundError):
        names = (info["name"] for info in system.ls(root, True) if info["type"] == "directory")
        return [folder / name.rstrip("/").rpartition("/")[2] for name in names]
    return []


def _remote_entry(file: Url, info: dict[str, Any]) -> Entry:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    return Entry(file, info["size"] or 0, str(version))


def read_blocks(files: Sequence[tuple[Entry, int]]) -> Iterator[tuple[Entry, int, bytes]]:
    """Reads files of one folder in turn, each from a given byte on, in blocks of bounded size.

    Each block comes after its file's entry and its place in that file. A local file is read to
    its present end. A store is asked for many small files at once.

    Raises:
        ChangedError: A file in a store no longer has the size that was listed.
    """
    batch: list[tuple[Entry, int, int]] = []
    batch_size = 0
    for entry, first in files:
        if isinstance(entry.file, Path):
            with entry.file.open("rb") as stream:
                start = stream.seek(first)
                while data := stream.read(_BLOCK_SIZE):
                    yield entry, start, data
                    start += len(data)
            continue
        for start in range(first, entry.size, _BLOCK_SIZE):
            end = min(start + _BLOCK_SIZE, entry.size)
            batch.append((entry, start, end))
            batch_size += end - start
            if batch_size >= _BLOCK_SIZE:
                yield from _fetch(batch)
                batch, batch_size = [], 0
    if batch:
        yield from _fetch(batch)


def read_json(file: Location, known: int, parse: Callable[[Any], _Content]) -> _Content | None:
    """A small file with a `version` up to `known`. None if it is absent, or empty.

    Raises:
        ValueError: The file is damaged, or in a newer format.
    """
    try:
        data = file.read_bytes().strip(b"\0")  # what a power cut can leave
        if not data:
            return None
        fields = json.loads(data)
        if fields["version"] <= known:
            return parse(fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error!r}). Repair it, or move it away.") from error
    raise NewerFormatError(str(file), fields["version"], known)


def _fetch(ranges: Sequence[tuple[Entry, int, int]]) -> Iterator[tuple[Entry, int, bytes]]:
    folder = ranges[0][0].file.parent
    assert isinstance(folder, Url)
    system, path = folder.connect()
    contents = system.cat_ranges(
        [f"{path}/{entry.file.name}" for entry, _, _ in ranges],
        [start for _, start, _ in ranges],
        [end + (end == entry.size) for entry, _, end in ranges],  # a byte more shows any growth
    )
    for (entry, start, end), data in zip(ranges, contents, strict=True):
        if isinstance(data, Exception):
            raise data
        if len(data) != end - start:
            raise ChangedError(f"{entry.file} was replaced while it was being read.")
        yield entry, start, data


def replace(
    file: Location, chunks: Iterable[bytes], *, tidy: bool = True, sync: bool = True
) -> None:
    """Swaps in new contents at once, so that a reader or a crash finds the old or the new.

    The contents go to a hidden draft, which is then renamed. Missing folders are made. Of several
    callers at one time, one wins.

    Args:
        file: The file, which need not exist.
        chunks: Its new contents.
        tidy: Whether to look for drafts of this file that a crash left, and delete them.
        sync: Whether to wait for the disk. If not, a power cut may leave the file empty.
    """
    # The name must not look like an event file, or TensorBoard would read it.
    prefix = f".draft-{zlib.crc32(os.fsencode(file.name)):08x}-"
    draft_name = prefix + uuid.uuid4().hex
    if isinstance(file, Url):
        system, path = file.connect()
        if system.async_impl:  # an object store, where an upload is all or nothing
            stores.put(file, b"".join(chunks))
        else:
            folder = path.rpartition("/")[0]
            system.makedirs(folder, exist_ok=True)
            system.pipe_file(f"{folder}/{draft_name}", b"".join(chunks))
            system.mv(f"{folder}/{draft_name}", path)
        return
    draft = file.with_name(draft_name)
    with _writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                stream.writelines(chunks)
                if sync:
                    stream.flush()
                    os.fsync(stream.fileno())
            others = list(file.parent.glob(f"{prefix}*")) if tidy else []
            try:
                draft.replace(file)
            except FileNotFoundError:
                if file.exists():  # a caller at the same time has won, and deleted this draft
                    return
                raise
            for other in others:
                other.unlink(missing_ok=True)
        finally:
            draft.unlink(missing_ok=True)


def replace_if_unchanged(file: Location, data: bytes, listed: Entry | None) -> None:
    """`replace`, provided that the file is as it was listed, or still absent if `listed` is None.

    S3 and Google Cloud Storage check the condition as they write. Elsewhere it is not checked.

    Raises:
        ChangedError: Someone else has written or deleted the file.
    """
    version = listed.version if listed else None
    if not (isinstance(file, Url) and stores.put_if_unchanged(file, data, version)):
        replace(file, [data])


def append(file: Path, data: bytes) -> None:
    """Hands all of `data` to the operating system, or none of it."""
    with _writing(file), open(file, "ab", buffering=0) as stream:
        written = 0
        try:
            while written < len(data):  # a disk that is nearly full takes only the first bytes
                written += stream.write(data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                stream.truncate(stream.tell() - written)
            raise


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    """Adds the file's name to errors, which a full disk's error lacks."""
    try:
        yield
    except OSError as error:
        message = f"Could not write to {file}: {error.strerror or error}. What it held is kept."
        if error.errno in _MOUNT_ERRORS:
            message += " If this is a mounted bucket, pass its URL, such as s3://bucket/run."
        raise OSError(error.errno, message) from error
