import concurrent.futures
import errno
import itertools
import re
import sys
import uuid
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxmetrics import read_run, writers
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import outages, parts, stores
from tests.runs.bucket import store


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow), "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return storage.locate(request.getfixturevalue("bucket")) / "run"
    return storage.locate(tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}")


def test_files_are_replaced_listed_and_read(folder):
    assert storage.list_entries(folder / "none") == []
    for name in ("b", "lr=0.1,x%20y/a", "a"):
        storage.replace(folder / name, [b"old"])
        old = storage.entry_of(folder / name)
        storage.replace(folder / name, [b"new"])
        assert storage.entry_of(folder / name) != old
        storage.replace(folder / name, [b"new ", name.encode()])
    a, b = storage.list_entries(folder)
    assert [(a.file, a.size), (b.file, b.size)] == [(folder / "a", 5), (folder / "b", 5)]
    assert list(storage.read_blocks([(a, 0), (b, 2)])) == [(a, 0, b"new a"), (b, 2, b"w b")]
    deep = storage.list_entries(folder, recursive=True)[2]
    assert deep.file.read_bytes() == b"new lr=0.1,x%20y/a"
    assert [bool(storage.entry_of(folder / name)) for name in ("a", "c", "lr=0.1,x%20y")] == [
        1,
        0,
        0,
    ]
    with pytest.raises(FileNotFoundError):
        (folder / "c").read_bytes()


def test_threads_that_replace_one_file_leave_a_whole_one(tmp_path):
    def save(byte):
        storage.replace(tmp_path / "file", [bytes([byte]) * 10_000] * 20)
        data = (tmp_path / "file").read_bytes()
        return len(data), len(set(data))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert set(threads.map(save, range(20))) == {(200_000, 1)}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_draft_that_a_crash_left_goes_with_the_next_replacement(tmp_path):
    def crash():
        (draft,) = tmp_path.iterdir()
        draft.with_name(f"{draft.name}0").touch()
        yield b""

    storage.replace(tmp_path / "file", crash(), tidy=False)
    storage.replace(tmp_path / "other", [b""])
    assert len(list(tmp_path.iterdir())) == 3
    storage.replace(tmp_path / "file", [b""])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "other"]


def test_url_that_went_through_path_is_still_a_url():
    assert storage.locate(Path("s3://b/run")) == storage.locate("s3://b/run/")
    assert str(storage.locate(Path("s3://b/run"))) == "s3://b/run"
    assert storage.locate("trial:/run") == Path("trial:/run")
    assert storage.locate("file:///a/b") == storage.locate(Path("file:///a/b")) == Path("/a/b")
    with pytest.raises(ValueError, match="s3:// URL that was joined to a local folder"):
        storage.locate(Path("s3://b/run").absolute())


def test_url_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("jaxmetrics[remote]")):
        storage.locate(Path("s3://b/run"))


def test_log_is_read_across_its_parts(folder):
    log = folder / "metrics.jsonl"
    for start, data in {0: b"ab\ncd\n", 3: b"cd\n", 6: b"ef\n", 9: b"gh\n"}.items():
        storage.replace(parts.part(log, start), [data])
    assert parts.read_log(log) == b"ab\ncd\nef\ngh\n"
    parts.part(log, 6).unlink()
    with pytest.raises(FileNotFoundError, match="000000000006 is missing"):
        parts.read_log(log)


@pytest.mark.slow
def test_large_log_that_is_replaced_between_two_requests_is_read_again(bucket, monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK_SIZE", 4)
    log, ranges = storage.locate(bucket) / "metrics.csv", itertools.count()
    storage.replace(log, [b"old\nold\n"])

    def widen(request):
        if "HTTP_RANGE" in request and next(ranges) == 1:
            storage.replace(log, [b"new,\nnew,\n"])

    with store().away(widen):
        assert parts.read_log(log) == b"new,\nnew,\n"


@pytest.fixture
def object_store(monkeypatch):
    """A folder in memory that is written as an object store is, with no drafts."""
    monkeypatch.setattr(MemoryFileSystem, "async_impl", True)
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.mark.filterwarnings("ignore:.*stays in parts")
@pytest.mark.parametrize("failures", [1, 1000])
@pytest.mark.parametrize("records", [3, 12])
def test_join_that_fails_and_empties_its_file_loses_nothing(
    object_store, monkeypatch, local_copies, failures, records
):
    writer, pipe_file = writers.Jsonl(object_store), MemoryFileSystem.pipe_file
    writer.write(Record(0, {"loss": 1}))
    attempts = itertools.count()

    def replace_at_once(system, path, data):
        if path.endswith("metrics.jsonl") and next(attempts) < failures:
            pipe_file(system, path, b"")
            raise ConnectionError
        pipe_file(system, path, data)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", replace_at_once)
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0)
    written, log = [0], object_store
    try:
        for step in range(1, records):
            writer.write(Record(step, {"loss": 1}))
            written.append(step)
            writer.flush()
            assert read_run(log)["loss"][0].tolist() == written
        writer.close()
    except OSError as error:
        log = str(error).rpartition("whole file is in ")[2].removesuffix(".")
    assert (log == object_store) == (failures == 1)
    assert read_run(log)["loss"][0].tolist() == written
    failures = 0
    writer.close()


def test_zonal_bucket_is_refused_before_any_file_is_replaced(object_store, monkeypatch):
    info = MemoryFileSystem.info
    monkeypatch.setattr(stores, "_GOOGLE_SCHEMES", ("memory",))
    monkeypatch.setattr(stores, "seconds_until_writable", lambda file: 0)
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *x: info(*x) | {"storageClass": "RAPID"})
    with pytest.raises(ValueError, match="zonal bucket"):
        writers.Jsonl(object_store).write(Record(0, {"loss": 1}, config={"lr": 1}))
    assert [entry.size for entry in storage.list_entries(storage.locate(object_store))] == [0]


def test_append_that_a_mounted_bucket_refuses_names_the_remedy(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")  # as Mountpoint does

    monkeypatch.setattr(storage, "open", refuse, raising=False)
    with pytest.raises(OSError, match="mounted bucket, pass its URL"):
        writers.Jsonl(tmp_path).write(Record(0, {"loss": 1}))


def test_password_of_a_url_is_in_no_message():
    file = storage.locate("memory://me:abc@host/run") / "metrics.jsonl"
    assert f"{file} {[file]}".count("me:REDACTED@host/run/metrics.jsonl") == 2
