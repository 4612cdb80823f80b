import concurrent.futures
import itertools
import re
import sys
import uuid
from pathlib import Path

import pytest

from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import parts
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
    assert [(folder / name).is_file() for name in ("a", "c", "lr=0.1,x%20y")] == [1, 0, 0]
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
