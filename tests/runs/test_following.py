import collections
import json
import random

import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.finding import find_sources
from jaxmetrics.runs.following import Follower
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.runs.bucket import store
from tests.writers.samples import write_all

WRITERS = [Jsonl, Csv, TensorBoard]


class Watcher:
    """Adds up what a follower tells of one run."""

    def __init__(self, root, step="step"):
        self._root = storage.locate(root)
        self._followers = collections.defaultdict(lambda: Follower(step))
        self.points, self.fresh_starts = None, 0

    def poll(self):
        (source,) = find_sources(self._root)
        self.news = self._followers[source.files[0]].poll(source)
        if self.news.starts_over:
            self.points, self.fresh_starts = collections.defaultdict(list), self.fresh_starts + 1
        for key, (steps, values) in self.news.log.curves.items():
            self.points[key] += zip(steps.tolist(), values.tolist(), strict=True)
        return self.points


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("in_bucket", [False, True])
def test_random_growth_new_keys_and_restarts(tmp_path, writer, in_bucket):
    root = f"memory://{tmp_path.name}" if in_bucket else tmp_path
    chance, watcher, records, step = random.Random(0), Watcher(root), [], 0
    for _ in range(4):
        step = max(0, step - chance.randrange(10))
        records = [record for record in records if record.step <= step]
        live = writer(root, resume_step=step)
        for step in range(step + 1, step + 40):  # noqa: B020
            results = {f"key{int(chance.expovariate(2))}": chance.randrange(10)}
            records.append(Record(step, results, time=chance.random()))
            live.write(records[-1])
            live.flush()
            if chance.random() < 0.3:
                expected = collections.defaultdict(list)
                for record in records:
                    for key, value in record.results.items():
                        expected[key].append((record.step, value))
                assert watcher.poll() == expected
        live.close()
    assert watcher.fresh_starts <= 8  # a restart or a new column, and never mere growth or a join


@pytest.mark.filterwarnings("ignore:The last row")
@pytest.mark.parametrize("writer", WRITERS)
def test_log_that_arrives_byte_by_byte(tmp_path, writer):
    records = [Record(step, {"note": 'größe,\n"a"', "loss": step / 8}) for step in (10, 11)]
    write_all(writer(tmp_path), records)
    (file,) = tmp_path.iterdir()
    whole, watcher = file.read_bytes(), Watcher(tmp_path)
    expected = [(10, 1.25), (11, 1.375)]
    for size in range(whole.index(b"\n") if writer is Csv else 0, len(whole) + 1):
        file.write_bytes(whole[:size])
        found = watcher.poll()["loss"]
        assert found == expected[: len(found)]
    assert found == expected
    assert watcher.fresh_starts <= 2


@pytest.mark.parametrize("writer", WRITERS)
def test_times_counts_place_and_outcome(tmp_path, writer):
    place = {"key": "block/hidden", "call": 41230, "loop": [2, 17]}
    live, watcher = writer(tmp_path), Watcher(tmp_path)
    broken = {"_nonfinite": {"loss": 3}, "_first_nonfinite": place}
    live.write(Record(1, {"loss": 2} | broken, time=5.5))
    assert watcher.poll() == {"loss": [(1, 2)], "_nonfinite/loss": [(1, 3)]}
    assert watcher.news.outcome.state == "open"
    live.write(Record(2, {"loss": 1}, time=6.5))
    live.write(Record(3, {"_first_nonfinite": place | {"loop": []}}, time=7.5))
    live.write(Record(4, broken, time=8.5))
    live.write(Record(400, broken, time=8.5, origin_step=4))
    live.set_outcome("failed")
    live.close()
    watcher.poll()
    log, starts_over, outcome = watcher.news
    assert (starts_over, outcome.state) == (False, "failed")
    assert [x.tolist() for x in log.times] == [[2, 3, 4], [6.5, 7.5, 8.5]]
    assert list(log.first_nonfinite) == [
        (3, "block/hidden in call 41230"),
        (4, "block/hidden in call 41230 at loop index [2, 17]"),
    ]


@pytest.mark.slow
def test_bucket_is_asked_only_for_what_is_new(bucket):
    live, watcher, requests = Jsonl(bucket), Watcher(bucket), []
    for step in range(200):
        live.write(Record(step, {"loss": 1}))
    live.close()
    live.write(Record(200, {"loss": 1}))
    watcher.poll()
    with store().away(requests.append):
        watcher.poll()
    assert [x for x in requests if "HTTP_RANGE" in x or "metrics" in x["PATH_INFO"]] == []
    live.close()
    with store().away(requests.append):
        assert len(watcher.poll()["loss"]) == 201
    (asked,) = (x["HTTP_RANGE"] for x in requests if "metrics.jsonl" in x["PATH_INFO"])
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert last - first < 1200 < first


def test_another_tools_csv_is_not_trusted_within_a_number(tmp_path):
    file, watcher = tmp_path / "log.csv", Watcher(tmp_path, ["frames", "step"])
    file.write_text("My run\nFrames;loss\n1;0,5\n2;1,2")
    assert watcher.poll() == {"loss": [(1, 0.5), (2, 1.2)]}  # it may be complete
    for more, last in [("5\n3;7", (2, 1.25)), ("5", (2, 1.25)), ("\n", (3, 75))]:
        file.write_text(file.read_text() + more)
        assert watcher.poll()["loss"][-1] == last
    assert (len(watcher.points["loss"]), watcher.fresh_starts) == (3, 2)


def test_trainer_state_is_followed_from_checkpoint_to_checkpoint(tmp_path):
    watcher = Watcher(tmp_path)
    for last in (1, 2):
        history = [{"step": step, "loss": 1} for step in range(1, last + 1)]
        (folder := tmp_path / f"checkpoint-{last}").mkdir()
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
        assert len(watcher.poll()["loss"]) == last


def test_damage_names_its_line_until_it_is_repaired(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        reporter.write({"loss": 1}, 1)
    file, watcher = tmp_path / "metrics.jsonl", Watcher(tmp_path)
    whole = file.read_bytes()
    watcher.poll()
    file.write_bytes(whole + b"notes\n")
    for _ in range(2):
        with pytest.raises(ValueError, match="Line 2 of"):
            watcher.poll()
    file.write_bytes(whole)
    (tmp_path / "metrics.outcome.json").write_text("{")
    with pytest.warns(UserWarning, match="outcome.json is damaged"):
        assert watcher.poll() == {"loss": [(1, 1)]}
