"""Folders, resuming, crashes and full disks, for the writers that make files."""

import concurrent.futures
import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxmetrics import writers
from jaxmetrics.results.record import Record
from tests.writers import stored
from tests.writers.samples import write_all

READERS = {
    "Jsonl": stored.jsonl_curves,
    "Csv": stored.csv_curves,
    "TensorBoard": stored.tensorboard_curves,
}


@pytest.fixture(params=READERS)
def name(request):
    return request.param


def log(name, folder, records, **options):
    write_all(getattr(writers, name)(folder, **options), records)


def losses(steps, value, run=None):
    return [Record(step, {"loss": value}, run=run) for step in steps]


def test_each_run_gets_its_own_folder_inside(name, tmp_path):
    runs = [0, 1, "eval", "seed_0", "0", "..", ".", "", "../out", "/etc", "a/b", "a%2Fb", "a\\b"]
    runs += ["metrics.jsonl", "metrics.csv", "x.tfevents", "ü" * 300, "ü" * 301, "nul\0"]
    folder = tmp_path / "run"
    records = [Record(1, {"who": who}, run=run) for who, run in enumerate([None, *runs])]
    log(name, folder, records)

    assert list(tmp_path.iterdir()) == [folder]
    found = {path.name: READERS[name](path)["who"] for path in folder.iterdir() if path.is_dir()}
    assert sorted(found.values()) == [[(1, who)] for who in range(1, len(runs) + 1)]
    assert [found[run] for run in ("seed_0", "seed_1", "eval")] == [[(1, 1)], [(1, 2)], [(1, 3)]]
    assert READERS[name](folder) == {"who": [(1, 0)]}


def test_resume_supersedes_later_records_of_each_run(name, tmp_path):
    log(name, tmp_path, losses([10, 20, 30, 40], 1, run=0) + losses([10, 20, 30], 1, run=1))
    log(name, tmp_path, losses([25], 2, run=0) + losses([30], 2, run=1), resume_step=np.int32(20))
    assert READERS[name](tmp_path / "seed_0") == {"loss": [(10, 1), (20, 1), (25, 2)]}
    assert READERS[name](tmp_path / "seed_1") == {"loss": [(10, 1), (20, 1), (30, 2)]}


def test_resume_twice(name, tmp_path):
    log(name, tmp_path, losses([10, 20, 30], 1))
    log(name, tmp_path, losses([30, 40], 2), resume_step=20)
    log(name, tmp_path, losses([15], 3), resume_step=10)
    assert READERS[name](tmp_path) == {"loss": [(10, 1), (15, 3)]}


def test_resume_judges_other_scales_by_their_origin(name, tmp_path):
    def report(step):
        return [
            Record(step, {"loss": step}),
            Record(step * 1000, {"vs_frames/loss": step}, origin_step=step),
            Record(step // 10, {"vs_updates/loss": step}, origin_step=step),
        ]

    log(name, tmp_path, report(0) + report(10) + report(20))
    log(name, tmp_path, report(30), resume_step=10)
    assert READERS[name](tmp_path) == {
        "loss": [(0, 0), (10, 10), (30, 30)],
        "vs_frames/loss": [(0, 0), (10_000, 10), (30_000, 30)],
        "vs_updates/loss": [(0, 0), (1, 10), (3, 30)],
    }


def test_superseded_records_are_moved_not_deleted(name, tmp_path):
    log(name, tmp_path, losses([10, 20, 30], 1))
    (path,) = tmp_path.iterdir()
    before = path.read_bytes()
    log(name, tmp_path, losses([20], 2), resume_step=10)
    (aside,) = tmp_path.glob("*superseded*")
    kept = before.removesuffix(aside.read_bytes())
    assert len(kept) < len(before)
    assert path.read_bytes().startswith(kept)


def test_writer_that_gets_no_record_changes_nothing(name, tmp_path):
    log(name, tmp_path, losses([10, 20], 1))
    log(name, tmp_path, [], resume_step=0)
    assert READERS[name](tmp_path) == {"loss": [(10, 1), (20, 1)]}


@pytest.mark.parametrize("first_is_closed", [True, False])
def test_second_writer_with_the_same_resume_step_keeps_the_new_records(
    name, tmp_path, first_is_closed
):
    log(name, tmp_path, losses([1, 2, 3], 1))
    first = getattr(writers, name)(tmp_path, resume_step=2)
    for record in losses([3, 4, 5], 2):
        first.write(record)
    if first_is_closed:
        first.close()
    log(name, tmp_path, [Record(4, {"score": 8})], resume_step=2)
    log(name, tmp_path, losses([6], 2), resume_step=2)
    write_all(first, losses([7], 2))
    assert READERS[name](tmp_path) == {
        "loss": [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2), (6, 2), (7, 2)],
        "score": [(4, 8)],
    }


@pytest.mark.parametrize("steps", [[3], [3, 4, 5]])
def test_training_again_from_one_checkpoint_in_one_process(name, tmp_path, steps):
    log(name, tmp_path, losses([1, 2, 3], 1))
    log(name, tmp_path, losses(steps, 2), resume_step=2)
    log(name, tmp_path, losses([3, 4], 3), resume_step=2)
    assert READERS[name](tmp_path) == {"loss": [(1, 1), (2, 1), (3, 3), (4, 3)]}


def test_writers_on_threads_share_a_folder(name, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")

    def train(who):
        writer = getattr(writers, name)(tmp_path / ("run", "link")[who % 2], resume_step=0)
        write_all(writer, [Record(step, {f"{who}/{step // 10}": step}) for step in range(1, 50)])

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(train, range(3)))
    assert READERS[name](tmp_path / "run") == {
        f"{who}/{ten}": [(step, step) for step in range(max(1, 10 * ten), 10 * ten + 10)]
        for who in range(3)
        for ten in range(5)
    }


def test_append_after_a_torn_record(name, tmp_path):
    log(name, tmp_path, losses([10, 20], 1) + losses([30], 123456))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    log(name, tmp_path, losses([30], 2), resume_step=30)
    assert READERS[name](tmp_path) == {"loss": [(10, 1), (20, 1), (30, 2)]}


def test_bad_settings_fail_at_once(name, tmp_path):
    make = getattr(writers, name)
    for step in (True, 1.5, "10"):
        with pytest.raises(TypeError, match="resume_step must be"):
            make(tmp_path, resume_step=step)
    with pytest.raises(ValueError, match="upload_seconds must be"):
        make(tmp_path, upload_seconds=0)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        make(tmp_path / "file")
    with pytest.raises(NotADirectoryError, match="file is a file"):
        make(tmp_path / "file/run")


KILLED = """
import itertools
from jaxmetrics import writers
from jaxmetrics.results.record import Record

all_writers = [getattr(writers, name)(name) for name in ("Jsonl", "Csv", "TensorBoard")]
for step in itertools.count():
    for writer in all_writers:
        writer.write(Record(step, {"loss": 1}))
    print(step, flush=True)
"""


@pytest.mark.slow
def test_kill_loses_no_written_record_and_the_run_resumes(tmp_path):
    with subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE) as child:
        written = len(list(itertools.islice(child.stdout, 50)))
        child.kill()
        written += len(child.stdout.readlines())
    assert child.returncode == -signal.SIGKILL
    for name, read in READERS.items():
        assert read(tmp_path / name)["loss"][:written] == [(step, 1) for step in range(written)]
        log(name, tmp_path / name, losses([21], 2), resume_step=20)
        assert read(tmp_path / name)["loss"] == [(step, 1) for step in range(21)] + [(21, 2)]


DISK_FULL = """
import resource
from jaxmetrics import writers
from jaxmetrics.results.record import Record

_, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for name in ("Jsonl", "Csv", "TensorBoard"):
    writer = getattr(writers, name)(name)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, unlimited))
    try:
        for step in range(1000):
            writer.write(Record(step, {"loss": 1}))
    except OSError as error:
        print(step, error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    writer.write(Record(5000, {"loss": 2}))
    writer.close()
"""


@pytest.mark.slow
def test_full_disk_is_a_clear_error_and_writing_goes_on_afterwards(tmp_path):
    child = subprocess.run([sys.executable, "-c", DISK_FULL], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    for (name, read), line in zip(READERS.items(), child.stdout.splitlines(), strict=True):
        failed_step, message = line.split(" ", 1)
        assert f"Could not write to {tmp_path / name}" in message
        assert "File too large" in message
        before = [(step, 1) for step in range(int(failed_step))]
        assert before
        assert read(tmp_path / name)["loss"] == [*before, (5000, 2)]
