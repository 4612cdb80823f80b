"""A file at a URL, and what S3 and Google Cloud Storage each need beyond fsspec's interface.

The rest of the package relies on two things that both promise: an upload is all or nothing, and a
listing shows every write that has finished.
"""

import contextlib
import dataclasses
import re
import time
from typing import Any

from jaxmetrics._extras import require
from jaxmetrics.results.secrets import without_secrets

_INSTALL = "'jaxmetrics[remote]'"
_S3_SCHEMES, _GOOGLE_SCHEMES = ("s3", "s3a"), ("gs", "gcs")
_LARGEST_S3_PUT = 5 * 2**30

_writable_at: dict[object, float] = {}
_regional_buckets: set[str] = set()


class ChangedError(OSError):
    """A file is no longer what a listing showed, so the folder must be listed again."""


class UnsafeBucketError(ValueError):
    """A bucket breaks the promise that an upload is all or nothing."""


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class Url:
    """A remote file or folder, with the part of `Path`'s interface that we need."""

    text: str

    def __repr__(self) -> str:
        return without_secrets(self.bucket) + self.text.removeprefix(self.bucket)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    @property
    def bucket(self) -> str:
        """The URL up to its path, such as `s3://bucket`."""
        return "/".join(self.text.split("/")[:3])

    @property
    def scheme(self) -> str:
        return re.split("::|://", self.text)[0]

    @property
    def is_at_google(self) -> bool:
        return self.scheme in _GOOGLE_SCHEMES

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def exists(self) -> bool:
        system, path = self.connect()
        return system.exists(path)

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
        options = {"use_listings_cache": False} if self.system_class().async_impl else {}
        return required("fsspec").url_to_fs(self.text, **options)

    def system_class(self) -> Any:
        """Raises if the package for this kind of URL is missing."""
        fsspec = required("fsspec")
        try:
            return fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            raise ModuleNotFoundError(
                f"A {self.scheme}:// URL needs a package that is missing ({error}). For S3 and "
                f"Google Cloud Storage, run: pip install {_INSTALL}"
            ) from error


def required(module: str) -> Any:
    """A module that comes with the `remote` extra."""
    return require(module, install=_INSTALL, purpose="A URL")


def put(file: Url, data: bytes, **options: object) -> None:
    """Uploads a whole object."""
    system, path = file.connect()
    time.sleep(seconds_until_writable(file))
    system.pipe_file(path, data, **options)
    if not file.is_at_google:
        return
    for other in list(_writable_at):
        if not seconds_until_writable(other):
            _writable_at.pop(other, None)
    _writable_at[file] = time.monotonic() + 1
    # A job's first upload is its claim or a new file. Asking the bucket would take more rights.
    if file.bucket not in _regional_buckets and system.info(path).get("storageClass") == "RAPID":
        raise UnsafeBucketError(
            f"{file.bucket} is a zonal bucket, where an upload that fails destroys the file that "
            "it replaces. Use a regional bucket."
        )
    _regional_buckets.add(file.bucket)


def put_if_unchanged(file: Url, data: bytes, version: str | None) -> bool:
    """Uploads an object if it still has a version, or for None if it is still absent.

    Returns:
        False, with nothing done, if the store has no such conditions.

    Raises:
        ChangedError: Someone else has written or deleted the file.
    """
    condition = _condition(file, version)
    if not condition:
        return False
    try:
        put(file, data, **condition)
    except Exception as error:
        is_conflict = (
            isinstance(error, FileExistsError)
            or (isinstance(error, FileNotFoundError) and version is not None)
            or http_status(error) in (409, 412)
            or type(error).__name__ == "GenerationMismatchError"  # gcsfs may not be installed
        )
        if is_conflict:
            raise ChangedError(f"{file} was changed by someone else ({error!r}).") from error
        if http_status(error) == 501:  # as some stores answer that speak S3's protocol
            return False
        raise
    return True


def _condition(file: Url, version: str | None) -> dict[str, object]:
    if file.is_at_google:
        return {"mode": "create"} if version is None else {"if_generation_match": int(version)}
    if file.scheme in _S3_SCHEMES:
        # s3fs sends a file of over two chunks in pieces, and would then drop `IfMatch`.
        condition = {"mode": "create"} if version is None else {"IfMatch": version}
        return {**condition, "chunksize": _LARGEST_S3_PUT // 2}
    return {}


def http_status(error: BaseException) -> int | None:
    """The status of the response behind an error of s3fs or gcsfs."""
    response, code = getattr(error.__cause__, "response", None), getattr(error, "code", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return 403
    return code if isinstance(code, int) else None


def seconds_until_writable(file: object) -> float:
    """Google Cloud Storage allows one write a second to each object."""
    return max(0.0, _writable_at.get(file, 0.0) - time.monotonic())
