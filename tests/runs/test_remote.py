"""Logs in a bucket, through the real s3fs."""

import collections
import contextlib
import itertools
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from jaxmetrics import read_run, writers
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import outages, parts, stores
from jaxmetrics.runs.buckets.claims import Claim
from jaxmetrics.runs.buckets.uploads import RemoteLogFile
from jaxmetrics.runs.formats import jsonl
from tests.runs.bucket import ANSWER_IS_LOST, store
from tests.runs.test_files import READERS, losses
from tests.writers import stored
from tests.writers.samples import VIDEO, write_all

pytestmark = [pytest.mark.end_to_end, pytest.mark.usefixtures("local_copies")]

LOGS = {"Jsonl": "metrics.jsonl", "Csv": "metrics.csv"}


@pytest.fixture(params=READERS)
def name(request):
    return request.param


def curves(name, url):
    """What the bucket holds now."""
    folder, copy = storage.locate(url), Path(tempfile.mkdtemp(dir="."))
    if name in LOGS:
        (copy / LOGS[name]).write_bytes(parts.read_log(folder / LOGS[name]))
    else:

        def download(listing):
            for old in copy.iterdir():
                old.unlink()
            for entry, _, data in storage.read_blocks([(entry, 0) for entry in listing]):
                (copy / entry.file.name).write_bytes(data)

        def listing():
            return storage.list_entries(folder)

        parts.despite_changes(download, listing(), listing)
    return READERS[name](copy)


def files_in(url):
    return [entry.file for entry in storage.list_entries(storage.locate(url))]


def parts_in(url):
    return [file for file in files_in(url) if re.match(r"events|metrics\.(csv|jsonl)", file.name)]


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_closed_log_is_the_local_one_and_uploads_stay_in_step(name, bucket, tmp_path, local_copies):
    records = [Record(step, {"loss": step}) for step in range(40)]
    writer, before = getattr(writers, name)(Path(f"{bucket}/run")), store().uploaded
    for record in records:
        writer.write(record)
        writer.flush()
    assert curves(name, f"{bucket}/run") == {"loss": [(step, step) for step in range(40)]}
    assert len(parts_in(f"{bucket}/run")) <= 10
    writer.close()
    write_all(getattr(writers, name)("local"), records)
    (local,) = Path("local").iterdir()
    assert store().uploaded - before < 5 * local.stat().st_size
    if name in LOGS:
        (file,) = files_in(f"{bucket}/run")
        assert (file.name, file.read_bytes()) == (local.name, local.read_bytes())
    assert not (tmp_path / "s3:").exists()
    assert not list(local_copies.iterdir())


def test_store_that_goes_away_neither_blocks_nor_loses(name, bucket):
    writer = getattr(writers, name)(bucket, upload_seconds=0.02)
    writer.write(Record(0, {"loss": 1}))
    with pytest.warns(UserWarning, match="Could not upload") as caught, store().away():
        for record in losses(range(1, 20), 1):
            writer.write(record)
        wait_until(lambda: any("Trying again" in str(warning.message) for warning in caught))
    wait_until(lambda: curves(name, bucket) == {"loss": [(step, 1) for step in range(20)]})
    writer.close()


def test_start_and_close_wait_for_the_store(bucket):
    def briefly_away(action):
        back = time.monotonic() + 0.4
        with store().away(lambda request: time.monotonic() < back):
            action()

    write_all(writers.Jsonl(bucket), losses([1, 2], 1))
    writer = writers.Jsonl(bucket, resume_step=1)
    briefly_away(lambda: writer.write(Record(2, {"loss": 2})))
    briefly_away(lambda: write_all(writer, losses([3], 2)))
    assert curves("Jsonl", bucket) == {"loss": [(1, 1), (2, 2), (3, 2)]}


def test_store_that_stays_away_leaves_the_log_on_disk(bucket, monkeypatch):
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0)
    writer = writers.Jsonl(bucket)
    writer.write(Record(1, {"loss": 1}))
    with store().away(), pytest.raises(OSError, match="Could not upload") as error:
        write_all(writer, losses([2], 1))
    copy = Path(re.search(r"whole file is in (.*)\.$", str(error.value))[1])
    assert stored.jsonl_curves(copy) == {"loss": [(1, 1), (2, 1)]}
    writer.close()
    assert curves("Jsonl", bucket) == {"loss": [(1, 1), (2, 1)]}


def test_missing_bucket_is_told_at_the_first_record(bucket):
    writer = writers.Jsonl(f"{bucket}-late/run")
    with pytest.raises(OSError, match="bucket does not exist"):
        writer.write(Record(1, {"loss": 1}))
    storage.locate(bucket).connect()[0].mkdir(f"{bucket}-late")
    writer.close()
    assert curves("Jsonl", f"{bucket}-late/run") == {"loss": [(1, 1)]}


@pytest.mark.parametrize("changes_done", range(5))
def test_crash_at_any_point_of_a_rewrite_leaves_the_old_log_or_the_new(bucket, changes_done):
    log, changes = storage.locate(bucket) / "metrics.jsonl", itertools.count()
    for start in (0, 2, 4):
        storage.replace(parts.part(log, start), [b"%d\n" % start])
    file = RemoteLogFile(log, Claim(log.parent), 1000, is_text=True)
    file.replace([b"x\n"])

    def refuses(request):
        return request["REQUEST_METHOD"] in ("PUT", "DELETE") and next(changes) >= changes_done

    with store().away(refuses), contextlib.suppress(OSError):
        file.flush(waits=False)
    assert parts.read_log(log) == (b"x\n" if changes_done >= 4 else b"0\n2\n4\n")
    file.close()
    assert log.read_bytes() == b"x\n"


def test_random_writes_flushes_and_restarts_give_the_local_log(bucket):
    random, step = np.random.default_rng(0), 0
    for _ in range(3):
        step = int(random.integers(step + 1))
        both = [writers.Csv(folder, resume_step=step) for folder in (bucket, "local")]
        for step in range(step + 1, step + 25):  # noqa: B020
            record = Record(step, {f"key{random.geometric(0.6)}": random.normal()})
            for writer in both:
                writer.write(record)
            if random.random() < 0.5:
                both[0].flush()
        both[0].flush()
        text = parts.read_log(storage.locate(bucket) / "metrics.csv")
        assert text == Path("local/metrics.csv").read_bytes()
    both[0].close()


def test_video_is_there_with_its_line(bucket):
    write_all(writers.Jsonl(bucket), [Record(step, {"rollout": VIDEO}) for step in (1, 2)])
    folder = storage.locate(bucket)
    line = parts.read_log(folder / "metrics.jsonl").splitlines()[1]
    ((_, result),) = jsonl.results_in(json.loads(line), folder)
    np.testing.assert_array_equal(result.value, VIDEO)


def test_downloaded_parts_are_resumed_on_a_local_disk(tmp_path):
    write_all(writers.Jsonl(tmp_path), losses([1, 2, 3], 1))
    log = tmp_path / "metrics.jsonl"
    first, *rest = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(first)
    parts.part(log, len(first)).write_bytes(b"".join(rest))
    write_all(writers.Jsonl(tmp_path, resume_step=2), losses([3], 2))
    assert curves("Jsonl", tmp_path) == {"loss": [(1, 1), (2, 1), (3, 2)]}


def test_deleted_temporary_files_cost_no_record(name, bucket, local_copies):
    def clean():
        for folder in local_copies.iterdir():
            shutil.rmtree(folder)

    writer = getattr(writers, name)(bucket)
    for record in losses(range(50), 1):
        writer.write(record)
    writer.flush()
    clean()
    writer.write(Record(50, {"loss": 1}))
    clean()  # now with a record that has not been uploaded
    write_all(writer, [Record(51, {"loss": 1, "late": 2}), Record(52, {"loss": 1})])
    assert curves(name, bucket) == {"loss": [(step, 1) for step in range(53)], "late": [(51, 2)]}


def test_video_survives_the_loss_of_its_temporary_file(bucket, local_copies):
    writer = writers.Jsonl(bucket)
    for record in [Record(1, {"loss": 1}), Record(2, {"rollout": VIDEO})]:
        writer.write(record)
    shutil.rmtree(next(local_copies.iterdir()))
    writer.close()
    np.testing.assert_array_equal(read_run(bucket)["rollout"][1], [VIDEO])


def test_deleted_part_is_uploaded_again(bucket):
    writer = writers.Jsonl(bucket)
    for record in losses(range(3), 1):
        writer.write(record)
        writer.flush()
    parts_in(bucket)[1].unlink()
    write_all(writer, losses([3], 1))
    assert read_run(bucket)["loss"][0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("status", "is_lasting"),
    [("400 Bad Request", True), ("405 Method Not Allowed", True), ("429 Too Many", False)],
)
def test_only_a_refusal_that_may_pass_is_tried_again(bucket, status, is_lasting):
    writer, puts = writers.Jsonl(bucket), itertools.count()
    writer.write(Record(1, {"loss": 1}))
    writer.write(Record(2, {"loss": 1}))
    raises = pytest.raises(OSError, match="Could not upload")
    with (
        store().away(lambda x: x["REQUEST_METHOD"] == "PUT" and not next(puts) and status),
        raises if is_lasting else contextlib.nullcontext(),
    ):
        writer.flush()
    writer.close()
    assert read_run(bucket)["loss"][0].tolist() == [1, 2]


@pytest.mark.parametrize(("status", "is_lasting"), [(401, True), (403, True), (429, False)])
def test_googles_refusals_are_told_from_its_outages(status, is_lasting):
    from gcsfs.retry import validate_response

    responses = [status, 200]
    with pytest.raises(Exception, match="No") if is_lasting else contextlib.nullcontext():
        place = storage.locate("memory://bucket")
        outages.patiently(place, lambda: validate_response(responses.pop(0), b"No", "path"))
    assert len(responses) == is_lasting


def test_upload_whose_answer_is_lost_is_not_made_twice(bucket):
    writer, puts = writers.Jsonl(bucket), itertools.count()
    writer.write(Record(1, {"loss": 1}))
    writer.write(Record(2, {"loss": 1}))
    with store().away(lambda x: x["REQUEST_METHOD"] == "PUT" and not next(puts) and ANSWER_IS_LOST):
        writer.flush()
    assert (next(puts), read_run(bucket)["loss"][0].tolist()) == (1, [1, 2])
    writer.close()


def test_store_without_conditional_writes_is_written_all_the_same(bucket):
    def refuses(request):
        return bool({"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"} & set(request)) and "501 Unknown"

    with store().away(refuses):
        write_all(writers.Jsonl(bucket), losses([1, 2], 1))
    assert read_run(bucket)["loss"][0].tolist() == [1, 2]


def test_no_object_at_google_is_written_twice_in_a_second(bucket, monkeypatch):
    monkeypatch.setattr(stores, "_GOOGLE_SCHEMES", ("s3",))  # there is no server of Google's here
    monkeypatch.setattr(stores, "_condition", lambda file, listed: {})
    times = collections.defaultdict(list)

    def note(request):
        if request["REQUEST_METHOD"] == "PUT":
            times[request["PATH_INFO"]].append(time.monotonic())

    writer = writers.Csv(bucket)
    with store().away(note):
        for step in range(8):
            writer.write(Record(step, {"loss": 1} | ({"late": 1} if step == 1 else {})))
            writer.flush()
        writer.close()
    gaps = np.concatenate([np.diff(each) for each in times.values()])
    assert gaps.size >= 2
    assert gaps.min() >= 1
    assert read_run(bucket)["loss"][0].tolist() == list(range(8))


def test_event_files_of_a_long_run_with_restarts_stay_few(tmp_path):
    url, most = f"memory://{tmp_path.name}", 0
    for start in range(0, 1300, 325):
        writer = writers.TensorBoard(url, resume_step=start - 1)
        for record in losses(range(start, start + 325), 1):
            writer.write(record)
            writer.flush()
            most = max(most, len(parts_in(url)))
        writer.close()
    assert most <= 25
    assert curves("TensorBoard", url) == {"loss": [(step, 1) for step in range(1300)]}


def test_running_tensorboard_keeps_its_place_while_parts_are_joined(tmp_path):
    writer, board = writers.TensorBoard(url := f"memory://{tmp_path.name}"), None
    for record in losses(range(79), 1):
        writer.write(record)
        writer.flush()
        if record.step % 4 == 0:
            board = board.Reload() if board else stored.tensorboard_events(url)
    writer.close()
    assert len(parts_in(url)) <= 6
    assert [point.step for point in board.Reload().Scalars("loss")] == list(range(79))


def test_no_join_exceeds_the_limit_on_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_LARGEST_JOIN", 1000)
    url = f"memory://{tmp_path.name}"
    for start in (0, 100):
        writer = writers.TensorBoard(url, resume_step=start - 1)
        for record in losses(range(start, start + 100), 1):
            writer.write(record)
            writer.flush()
        writer.close()
    assert 800 < max(entry.size for entry in storage.list_entries(storage.locate(url))) <= 1000
    assert read_run(url)["loss"][0].tolist() == list(range(200))


@pytest.mark.parametrize("requests_done", range(1, 5))
def test_reader_gets_the_whole_log_while_close_joins_the_parts(bucket, requests_done):
    writer, requests = writers.Jsonl(bucket), itertools.count()
    for record in losses(range(3), 1):
        writer.write(record)
        writer.flush()
    with store().away(lambda request: next(requests) == requests_done and writer.close()):
        assert read_run(bucket)["loss"][0].tolist() == [0, 1, 2]
    writer.close()
