"""Opens, lists and replaces files, on the local disk or at any URL that fsspec knows.

A `Location` is a `Path` or a `Url`, and the functions here take either. All that is particular to
S3 or to Google Cloud Storage is here too, but for which errors are worth a retry (see `outages`).
The rest of the package relies on two things that both promise: an upload is all or nothing, and a
listing shows every write that has finished.
"""

import contextlib
import dataclasses
import os
import re
import stat
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmetrics._extras import require

# `Path("s3://b/run")` leaves one slash. Any other name that ends in a colon is a local folder.
_SCHEMES = "s3a?|gc?s|az|abfss?|adl|hdfs|hf|oci|oss|s?ftp|https?|memory"
_PATH_OF_URL = re.compile(rf"\A({_SCHEMES}):[/\\](?![/\\])")
_URL_INSIDE_PATH = re.compile(rf"/({_SCHEMES}):/")
_INSTALL = "'jaxmetrics[remote]'"
_S3_SCHEMES, _GOOGLE_SCHEMES = ("s3", "s3a"), ("gs", "gcs")
_LARGEST_S3_PUT = 5 * 2**30
_BLOCK_SIZE = 2**23
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")  # Google's, S3's, others'


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """A remote file or folder, with the part of `Path`'s interface that reading needs."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def scheme(self) -> str:
        return re.split("::|://", self.text)[0]

    @property
    def is_at_google(self) -> bool:
        return self.scheme in _GOOGLE_SCHEMES

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def exists(self) -> bool:
        system, path = self.connect()
        return system.exists(path)

    def is_file(self) -> bool:
        # fsspec's own `isfile` takes a store that is away for a file that is absent.
        return entry_of(self) is not None

    def read_bytes(self) -> bytes:
        system, path = self.connect()
        return system.cat_file(path)

    def unlink(self, missing_ok: bool = False) -> None:
        system, path = self.connect()
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            system.rm_file(path)

    def connect(self) -> tuple[Any, str]:
        """The file system, which fsspec keeps for each process, and the path within it."""
        # A cached listing would hide what another machine has written since.
        options = {"use_listings_cache": False} if _system_class(self.text).async_impl else {}
        return _fsspec().url_to_fs(self.text, **options)


Location = Path | Url

_writable_at: dict[Location, float] = {}


def locate(path: str | os.PathLike[str] | Url) -> Location:
    """What a user's path or URL names. Nothing is contacted or created."""
    if isinstance(path, Url):
        return path
    text = str(path) if "://" in str(path) else os.fspath(path)  # epath and upath are URLs
    text = _PATH_OF_URL.sub(r"\1://", re.sub(r"\Afile:(//)?(?=/)", "", text))
    if "://" in text:
        _system_class(text)
        return Url(text.rstrip("/"))
    if found := _URL_INSIDE_PATH.search(text):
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


class ChangedError(OSError):
    """A file is no longer what a listing showed, so the folder must be listed again."""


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
        _remote_entry(folder / name.removeprefix(inside), info)
        for info in found
        if info["type"] == "file" and (name := info["name"]).startswith(inside) and name[-1] != "/"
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
            if (batch_size := batch_size + end - start) >= _BLOCK_SIZE:
                yield from _fetch(batch)
                batch, batch_size = [], 0
    if batch:
        yield from _fetch(batch)


def read_whole(entry: Entry) -> bytes:
    """A file's bytes, all from one version of it.

    Raises:
        ChangedError: A file in S3 no longer has the size that was listed.
    """
    # s3fs would fetch a large file in pieces, without noticing if it is replaced in between.
    if isinstance(entry.file, Url) and entry.file.scheme in _S3_SCHEMES:
        return b"".join(data for _, _, data in read_blocks([(entry, 0)]))
    return entry.file.read_bytes()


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
            _put(file, b"".join(chunks))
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
    if isinstance(file, Url) and (condition := _condition(file, listed)):
        try:
            return _put(file, data, **condition)
        except Exception as error:
            if _is_conflict(error, listed):
                raise ChangedError(f"{file} was changed by someone else ({error!r}).") from error
            # Some stores that speak S3's protocol have no conditions, and neither has an old gcsfs.
            if not (http_status(error) == 501 or isinstance(error, TypeError)):
                raise
    replace(file, [data])


def _condition(file: Url, listed: Entry | None) -> dict[str, Any]:
    if file.is_at_google:
        return {"if_generation_match": int(listed.version)} if listed else {"mode": "create"}
    if file.scheme in _S3_SCHEMES:
        # s3fs sends a file of over two chunks in pieces, and would then drop `IfMatch`.
        condition = {"IfMatch": listed.version} if listed else {"mode": "create"}
        return condition | {"chunksize": _LARGEST_S3_PUT // 2}
    return {}


def _is_conflict(error: Exception, listed: Entry | None) -> bool:
    return (
        isinstance(error, FileExistsError)
        or (isinstance(error, FileNotFoundError) and listed is not None)
        or http_status(error) in (409, 412)
        or type(error).__name__ == "GenerationMismatchError"  # gcsfs's, which may not be installed
    )


def http_status(error: BaseException) -> int | None:
    """The status of the response behind an error of s3fs or gcsfs."""
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return 403
    return code if isinstance(code := getattr(error, "code", None), int) else None


def seconds_until_writable(file: Location) -> float:
    """Google Cloud Storage allows one write a second to each object."""
    return max(0.0, _writable_at.get(file, 0.0) - time.monotonic())


def _put(file: Url, data: bytes, **options: Any) -> None:
    system, path = file.connect()
    time.sleep(seconds_until_writable(file))
    system.pipe_file(path, data, **options)
    if file.is_at_google:
        for other in list(_writable_at):
            if not seconds_until_writable(other):
                _writable_at.pop(other, None)
        _writable_at[file] = time.monotonic() + 1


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
        raise OSError(error.errno, message) from error


def _fsspec() -> Any:
    return require("fsspec", install=_INSTALL, purpose="A URL")


def _system_class(url: str) -> Any:
    scheme, fsspec = Url(url).scheme, _fsspec()
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"A {scheme}:// URL needs a package that is missing ({error}). For S3 and Google "
            f"Cloud Storage, run: pip install {_INSTALL}"
        ) from error
