"""Two jobs that write one run, on a disk and in a bucket."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import shutil
import threading

import pytest

from jaxmetrics import read_run, writers
from jaxmetrics.results.record import Record
from jaxmetrics.runs import finding, storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.buckets.claims import Claim
from jaxmetrics.runs.buckets.uploads import RemoteLogFile
from jaxmetrics.runs.configs import read_config
from jaxmetrics.runs.locks import RunInUseError
from jaxmetrics.runs.outcomes import read_outcome
from tests.runs import jobs
from tests.runs.bucket import ANSWER_IS_LOST, store
from tests.runs.test_remote import curves
from tests.runs.test_reruns import superseded
from tests.writers.samples import write_all

pytestmark = [pytest.mark.end_to_end, pytest.mark.usefixtures("local_copies")]

ROUNDS = int(os.environ.get("JAXMETRICS_RANDOM_ROUNDS", 1))


@pytest.fixture
def start():
    """Starts jobs, and ends those that are left."""
    started = []
    yield lambda *arguments: started.append(jobs.Job(*arguments)) or started[-1]
    for job in started:
        job.kill()


def ask(job, record):
    job.connection.send(record)
    return job.hear()


def loss(step, run=None):
    return Record(step, {"loss": 1}, run=run)


def test_second_process_on_a_disk_raises_until_the_first_has_ended(tmp_path, start):
    root = tmp_path / "runs"
    first = start(jobs.write_when_told, root)
    assert [ask(first, loss(1, run)) for run in (None, 0)] == [None, None]
    for folder, run in [(root, None), (root, 0), (root / "seed_0", None), (tmp_path, "runs")]:
        with pytest.raises(OSError, match="Another process is writing the run in"):
            writers.Csv(folder, resume_step=0).write(loss(2, run))
    write_all(writers.Jsonl(root), [loss(1, 1)])  # another run of the same sweep
    second = writers.Jsonl(root)
    with pytest.raises(OSError, match="Another process"):
        second.write(loss(2, 0))
    assert read_outcome(root / "seed_0").state == "open"

    first.kill()
    second.write(loss(2, 0))
    third = start(jobs.write_when_told, root)
    assert "Another process" in ask(third, loss(3, 0))
    second.close()
    assert [ask(third, loss(3, 0)), ask(third, None)] == [None, None]
    assert read_run(root / "seed_0")["loss"][0].tolist() == [1, 2, 3]
    write_all(writers.Jsonl(root), [loss(2)])  # the killed job's other run
    assert not [*tmp_path.rglob(".*"), *tmp_path.rglob("*.csv")]


def test_runs_of_one_writer_share_an_open_file(tmp_path):
    before, writer = len(os.listdir("/dev/fd")), writers.Jsonl(tmp_path)
    for run in range(20):
        writer.write(loss(1, run))
    assert len(os.listdir("/dev/fd")) <= before + 1
    writer.close()


def test_older_job_in_a_bucket_raises_and_keeps_its_records(bucket, start, local_copies):
    older = writers.Jsonl(bucket)
    older.write(loss(1))
    newer = start(jobs.write_when_told, bucket)
    assert ask(newer, loss(2)) is None
    older.write(loss(3))
    for action in (older.flush, lambda: older.write(loss(4)), older.close):
        with pytest.raises(OSError, match=r"has taken over.*whole file is in") as error:
            action()
    copy = str(error.value).rpartition(" is in ")[2].removesuffix(".")
    assert read_run(copy)["loss"][0].tolist() == [1, 3, 4]
    assert read_outcome(storage.locate(bucket)).state == "open"
    assert [ask(newer, loss(5)), ask(newer, None)] == [None, None]
    write_all(writers.Jsonl(bucket), [loss(6)])
    assert read_run(bucket)["loss"][0].tolist() == [1, 2, 5, 6]


def opened(log):
    return RemoteLogFile(log, Claim(log.parent), 1000, is_text=True)


def test_job_that_was_taken_over_long_ago_leaves_a_third_alone(bucket):
    folder = storage.locate(bucket)
    Claim(folder)  # a killed job's, so that the first's number is above the third's
    first, second = Claim(folder), Claim(folder)
    second.release(second.list_folder())
    third = Claim(folder)
    first.release(first.list_folder())
    assert [claim.holds(claim.list_folder()) for claim in (first, third)] == [False, True]


def test_records_of_a_job_that_makes_no_claim_are_not_replaced(bucket):
    file = opened(log := storage.locate(bucket) / "metrics.jsonl")
    file.append(lines(1))
    file.flush()
    storage.replace(parts.part(log, 2), [lines(2, 3)])
    file.append(lines(4))
    for action in (file.flush, lambda: file.append(lines(5)), file.close):
        with pytest.raises(RunInUseError, match="Another job has written"):
            action()
    assert parts.read_log(log) == lines(1, 2, 3)


def lines(*numbers):
    return b"".join(b"%d\n" % number for number in numbers)


@pytest.mark.parametrize(
    ("flushed", "older_does", "newer_supersedes"),
    [(4, "joins", False), (2, "rewrites", False), (2, "appends", True)],
)
def test_takeover_between_any_two_requests_loses_nothing_flushed(
    bucket, flushed, older_does, newer_supersedes
):
    for delay in itertools.count():
        log = storage.locate(bucket) / str(delay) / "metrics.jsonl"
        for number in range(flushed):
            storage.replace(parts.part(log, 2 * number), [lines(number)])
        older, requests, seen = opened(log), itertools.count(), []
        if older_does == "rewrites":
            older.replace([lines(*range(flushed)).replace(b"\n", b",\n")])
        older.append(lines(8))

        def take_over(request, log=log, delay=delay, requests=requests, seen=seen):
            if next(requests) == delay:
                newer = opened(log)
                if newer_supersedes:
                    newer.replace([])
                newer.append(lines(9))
                newer.flush()
                seen += [newer, parts.read_log(log)]

        with store().away(take_over), contextlib.suppress(RunInUseError):
            older.flush()
            assert not seen or newer_supersedes or lines(8) in seen[1]
        if not seen:
            return older.close()
        newer, text = seen
        assert parts.read_log(log) == text
        before = b"" if newer_supersedes else lines(*range(flushed))
        assert text.replace(b",", b"").replace(lines(8), b"") == before + lines(9)
        with contextlib.suppress(RunInUseError):  # it may know already
            older.append(lines(7))
        with pytest.raises(RunInUseError):
            older.close()
        newer.close()


class Cluster:
    """The jobs of one run. Each logs its own number as its loss."""

    def __init__(self, url, start):
        self.url, self._start = url, start
        self.config, self.jobs = {"lr": 0}, []
        self.flushed = set()  # of steps and jobs

    def start(self, first_step, resume_step=None, config=None):
        number = len(self.jobs)
        arguments = self.url, number, first_step, resume_step, config or self.config
        job = self._start(jobs.train, *arguments)
        job.number, job.first_step = number, first_step
        job.cut = first_step if resume_step is None else resume_step + 1
        self.jobs.append(job)
        if refusal := self.hear(job):
            self.jobs.pop()
        return refusal

    def hear(self, job):
        """The job's last word, or None if it has only flushed."""
        if isinstance(word := job.hear(), str):
            return word
        self.flushed = self.flushed | {(n, job.number) for n in range(job.first_step, word + 1)}

    def last_word(self, job):
        with contextlib.suppress(EOFError):
            return next(filter(None, (self.hear(job) for _ in itertools.count())))

    def standing(self, points):
        """The points that no later job has gone back over."""
        cuts = [job.cut for job in self.jobs]
        return {(step, n) for step, n in points if all(step < cut for cut in cuts[int(n) + 1 :])}

    def check(self, points, flushed):
        """The curve is one line of attempts, with every flushed point that belongs to it."""
        steps, numbers = map(list, zip(*points, strict=True))
        assert (steps, numbers) == (sorted(set(steps)), sorted(numbers))
        assert self.standing(flushed) <= set(points)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("in_bucket", [False, True])
def test_random_kills_reruns_rivals_cleaners_and_refusals(
    request, tmp_path, start, local_copies, seed, in_bucket
):
    url = request.getfixturevalue("bucket") if in_bucket else str(tmp_path / "run")
    chance, cluster, is_over = random.Random(seed), Cluster(url, start), threading.Event()
    fresh_steps = itertools.count(10_000, 10_000)
    cluster.start(0)

    def read_all_along():
        while not is_over.wait(0.3):
            flushed, name = cluster.flushed, random.choice(["metrics.jsonl", "metrics.csv"])
            (source,) = finding.find_sources(storage.locate(url) / name)
            cluster.check(list(zip(*source.read("step").curves["loss"], strict=True)), flushed)

    def refuses(request):
        is_change = request["REQUEST_METHOD"] in ("PUT", "DELETE")
        return is_change and random.random() < 0.2 and random.choice([True, ANSWER_IS_LOST])

    events = ["go on", "resume", "rerun", "evaluate", "close", "rival", "other config"]
    events += ["clean", "refuse"] * in_bucket
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        reader = threads.submit(read_all_along)
        try:
            for event in chance.sample(events, len(events)):
                job = cluster.jobs[-1]
                is_over.wait(chance.random() / 4)
                recent = chance.choice(sorted(cluster.standing(cluster.flushed))[-3:])[0]
                if event == "rival":
                    refusal = cluster.start(next(fresh_steps)) or cluster.last_word(job)
                    assert ("has taken over" if in_bucket else "Another process") in refusal
                elif event == "other config":
                    assert "another config" in cluster.start(recent, config={"lr": -1})
                elif event == "clean":
                    for folder in local_copies.iterdir():
                        shutil.rmtree(folder, ignore_errors=True)
                elif event == "refuse":
                    with store().away(refuses):
                        assert [cluster.hear(job) for _ in range(3)] == [None] * 3
                else:
                    job.connection.send("close") if event == "close" else job.kill()
                    assert cluster.last_word(job) == ("closed" if event == "close" else None)
                    for name in jobs.NAMES * (event == "evaluate"):
                        write_all(getattr(writers, name)(url), [Record(0, {"score": 7})])
                    if event == "resume":
                        cluster.config = {"lr": 1}
                    first = recent if event == "rerun" else next(fresh_steps)
                    assert cluster.start(first, recent if event == "resume" else None) is None
                assert cluster.hear(cluster.jobs[-1]) is None
            cluster.jobs[-1].connection.send("close")
            assert cluster.last_word(cluster.jobs[-1]) == "closed"
        finally:
            is_over.set()
    reader.result()
    assert read_config(storage.locate(url)).config == {"lr": 1}
    for name in jobs.NAMES:
        found = curves(name, url)
        cluster.check(found["loss"], cluster.flushed)
        assert cluster.standing(found["loss"]) == set(found["loss"])
        assert cluster.flushed <= {*found["loss"], *superseded(name, url)["loss"]}
        assert found["score"] == [(0, 7)]
