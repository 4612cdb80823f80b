import contextlib
import json
import sys
from pathlib import Path

import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.outcomes import FILE_NAME, read_outcome
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.writers.samples import write_all

SAMPLE = Path(__file__).parents[1] / "data/formats/outcome-v1" / FILE_NAME


def test_format_is_that_of_the_sample(tmp_path):
    assert read_outcome(SAMPLE.parent) == ("interrupted", 1_700_000_002.5, None, None)
    sample = SAMPLE.parents[1] / "outcome-v2" / FILE_NAME
    assert str(read_outcome(sample.parent).error) == "ValueError: No data at s3://me:REDACTED@host"
    with contextlib.suppress(ValueError), jm.Reporter([Jsonl(tmp_path)]) as reporter:
        reporter.write({"loss": 1}, 1)
        raise ValueError("No data at s3://me:abc@host")
    new, old = (json.loads(file.read_bytes()) for file in (tmp_path / FILE_NAME, sample))
    assert new | {"time": old["time"], "job": old["job"]} == old


@pytest.mark.parametrize("writers", [[Jsonl], [Csv], [TensorBoard], [Jsonl, Csv, TensorBoard]])
@pytest.mark.parametrize("in_bucket", [False, True])
def test_each_run_is_open_until_its_reporter_ends_and_again_when_resumed(
    tmp_path, writers, in_bucket
):
    root = storage.locate(f"memory://{tmp_path.name}" if in_bucket else tmp_path)

    def states():
        return [read_outcome(root / f"seed_{run}").state for run in (0, 1)]

    endings = {"failed": lambda: 1 / 0, "interrupted": lambda: sys.exit(143), "finished": int}
    for step, (state, end) in enumerate(endings.items()):
        resumed = [writer(str(root), resume_step=step - 1) for writer in writers]
        with contextlib.suppress(ZeroDivisionError, SystemExit), jm.Reporter(resumed) as reporter:
            for run in (0, 1):
                reporter.write({"loss": 1}, step, run=run)
            reporter.flush()
            assert states() == ["open", "open"]
            end()
        assert states() == [state, state]
    assert jm.read_run(str(root / "seed_1"))["loss"][0].tolist() == [0, 1, 2]


def test_run_stays_open_while_another_reporter_of_the_process_writes_it(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as training:
        training.write({"loss": 1}, 1)
        training.flush()
        with jm.Reporter([Jsonl(tmp_path)]) as evaluation:
            evaluation.write({"score": 1}, 2)
        assert read_outcome(tmp_path).state == "open"
    assert read_outcome(tmp_path).state == "finished"


def test_writer_that_is_told_no_outcome_leaves_none(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(SAMPLE.read_bytes())
    write_all(Jsonl(tmp_path), [Record(1, {"loss": 1})])
    assert read_outcome(tmp_path) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"{", "damaged"), (b'{"version":1,"state":"x"}', "damaged"), (b'{"version":3}', "Upgrade")],
)
def test_outcome_that_cannot_be_read_does_not_hide_the_log(tmp_path, content, message):
    write_all(Jsonl(tmp_path), [Record(1, {"loss": 1})])
    (tmp_path / FILE_NAME).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_outcome(tmp_path)
    assert list(jm.read_run(tmp_path)) == ["loss"]


@pytest.mark.parametrize("content", [b"", bytes(60)])
def test_file_that_a_power_cut_has_emptied_is_no_outcome(tmp_path, content):
    (tmp_path / FILE_NAME).write_bytes(content)
    assert read_outcome(tmp_path) is None
