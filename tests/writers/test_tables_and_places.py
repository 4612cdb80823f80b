"""Tables and the place of the first non-finite value: text in dashboards, and exact in files."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.writers.render.charts import charts_of
from tests.writers import stored

IDS = [2**53 + 1, 7]
PLACES = [
    {"key": "block/hidden", "call": 41230, "loop": [2, 17]},
    {"key": "loss", "call": 2**40, "loop": []},
]
PLACE_TEXTS = [
    "eval/block/hidden in call 41230 at loop index [2, 17]",
    f"eval/loss in call {2**40}",
]
TABLE_TEXT = f"{'id':>16}  loss\n{IDS[0]}   2.5\n{7:16}     1"


def write_seeds(writer):
    with jm.Reporter([writer]) as reporter:
        for seed, place in enumerate(PLACES):
            worst = {"id": np.array(IDS), "loss": [2.5, 1.0]}
            results = {"loss": 0.5, "worst": worst, "_first_nonfinite": place}
            reporter.write(results, 10, run=seed, prefix="eval", kinds={"worst": "table"})


def test_json_lines(tmp_path):
    write_seeds(jm.writers.Jsonl(tmp_path))
    for seed, place in enumerate(PLACES):
        found = {key: x for key, [(_, x)] in stored.jsonl_curves(tmp_path / f"seed_{seed}").items()}
        assert found["eval/worst/id"] == IDS
        assert found["_first_nonfinite/key"] == f"eval/{place['key']}"
        assert found["_first_nonfinite/call"] == place["call"]
        assert found.get("_first_nonfinite/loop", []) == place["loop"]
    assert not [key for key in jm.read_runs(tmp_path) if "worst" in key or "/call" in key]


def test_csv(tmp_path):
    write_seeds(jm.writers.Csv(tmp_path))
    (row,) = stored.csv_rows(tmp_path / "seed_0")
    assert json.loads(row["eval/worst/id"]) == IDS
    place = [row[f"_first_nonfinite/{name}"] for name in ("key", "call", "loop")]
    assert place == ["eval/block/hidden", "'41230", "[2,17]"]  # marked as text, so it is no curve
    assert not [key for key in jm.read_runs(tmp_path) if "worst" in key or "/call" in key]


def tensorboard(folder):
    write_seeds(jm.writers.TensorBoard(folder))
    for seed in (0, 1):
        events = stored.tensorboard_events(folder / f"seed_{seed}")
        texts = {tag: events.Tensors(tag)[0].tensor_proto for tag in events.Tags()["tensors"]}
        yield (
            events.Tags()["scalars"],
            {
                k: f"\n{x.string_val[0].decode()}".replace("\n    ", "\n")[1:]
                for k, x in texts.items()
            },
        )


def wandb(folder):
    write_seeds(jm.writers.Wandb(dir=folder))
    for seed in (0, 1):
        found = {k: x for k, [(_, x)] in stored.wandb_runs(folder)[f"seed_{seed}"].curves().items()}
        texts = {key: value for key, value in found.items() if isinstance(value, str)}
        yield list(found.keys() - texts.keys()), texts


def mlflow(folder):
    write_seeds(jm.writers.Mlflow(tracking_uri=stored.mlflow_uri(folder)))
    for seed in (0, 1):
        run = stored.mlflow_runs(folder)[f"seed_{seed}"]
        root = Path(stored.mlflow_client(folder).download_artifacts(run.info.run_id, "texts"))
        files = root.rglob("10.txt")
        yield (
            list(run.data.metrics),
            {str(x.parent.relative_to(root)): x.read_text() for x in files},
        )


@pytest.mark.parametrize(
    "dashboard", [tensorboard, *(pytest.param(x, marks=pytest.mark.slow) for x in (wandb, mlflow))]
)
def test_dashboards_show_text_and_no_curves(dashboard, tmp_path):
    for (curves, texts), place in zip(dashboard(tmp_path), PLACE_TEXTS, strict=True):
        assert curves == ["eval/loss"]
        assert texts == {"_first_nonfinite": place, "eval/worst": TABLE_TEXT}


def test_the_console_warns_in_one_line():
    write_seeds(jm.writers.Console(file=(file := io.StringIO())))
    assert file.getvalue().splitlines()[:2] == [
        f"seed_0  step 10  eval/loss=0.5  eval/worst/id=[{IDS[0]} 7]  eval/worst/loss=[2.5 1]",
        f"seed_0  step 10  warning: the first non-finite value came from {PLACE_TEXTS[0]}",
    ]


def test_the_console_tells_the_first_place_at_once_whatever_it_holds_back():
    console = jm.writers.Console(file=(file := io.StringIO()), keys=["other"], min_seconds=60)
    console.write(jm.Record(0, {"other": 1}))
    for step in (1, 2, 3):
        console.write(jm.Record(step, {"_first_nonfinite": {"key": "x", "call": step, "loop": []}}))
        assert len(file.getvalue().splitlines()) == 2
    console.close()
    assert [line.split(" from ")[1] for line in file.getvalue().splitlines()[1:]] == [
        "x in call 1",
        "x in call 2",
    ]


def test_a_terminal_keeps_the_earliest_place_in_view(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    console = jm.writers.Console(file=(file := Terminal()))
    for step, place in enumerate(PLACES):
        console.write(jm.Record(step, {"_first_nonfinite": place}, run=step))
    console.close()
    assert (
        "block/hidden in call 41230 at loop index [2, 17], by step 0 of seed_0" in file.getvalue()
    )
    assert "loss in call" not in file.getvalue()


def test_several_tables_columns_with_a_slash_and_columns_of_text():
    results = {"top": {"batch": {"id": np.array([[1], [2]])}, "loss": np.array([[0.5], [np.nan]])}}
    results["notes"] = {"name": ["a\nb", None, "c"], "n": [1, 2]}
    kinds = dict.fromkeys(["top/batch/id", "top/loss", "notes/name", "notes/n"], "table")
    record = jm.Record(0, results, kinds=kinds, labels={"top/batch/id": ("batch/id",)})
    assert dict(charts_of(record)) == {
        "top": "   batch/id  loss\n0         1   0.5\n1         2   nan",
        "notes": "name  n\na\\nb  1\n      2\n   c   ",
    }


@pytest.mark.parametrize("ids", [[2**60 + 1, None], np.ma.array([2**60 + 1, 5], mask=[0, 1])])
def test_long_ids_beside_a_gap_keep_their_digits(tmp_path, ids):
    with jm.Reporter([jm.writers.Jsonl(tmp_path)]) as reporter:
        reporter.write({"worst": {"id": ids}}, 0, kinds={"worst": "table"})
    assert list(jm.read_run(tmp_path)["worst/id"][1][0]) == [str(2**60 + 1), ""]
