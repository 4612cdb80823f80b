import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics.analysis.cli import main
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.formats import csv_reader, jsonl_reader
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.analysis.sweeps import log
from tests.runs.bucket import bucket  # noqa: F401
from tests.writers.samples import INF, NAN, write_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = Path(__file__).parents[2] / "data/formats"
KEYS = ["loss", "a/b", "step", "time", "results/run", "config/lr", "=1+1", "größe", 'a,"b"\nc']
RENAMED = {"step", "time", "results/run", "config/lr"}


def random_records(seed):
    """Sweep records with repeated steps, and what the frame should hold for each run and step."""
    random = np.random.default_rng(seed)
    records, expected = [], {}
    for lane in range(3):
        for step in np.sort(random.integers(2**40, 2**40 + 25, 40)).tolist():
            keys = random.choice(KEYS, random.integers(1, 4), replace=False).tolist()
            values = {key: random.choice([np.float32(random.normal()), INF, 3]) for key in keys}
            time = random.random()
            settings = {"config": {"algo": "ppo"}, "run_config": {"lr": 3e-4, "seed": lane}}
            array = {"each": np.array([lane, NAN]), "note": "text"}
            records.append(Record(step, values | array, time=time, **settings))
            records.append(Record(7, {"vs_n/loss": 1.0}, origin_step=step, **settings))
            renamed = {f"results/{k}" if k in RENAMED else k: v for k, v in values.items()}
            expected.setdefault((lane, step), {}).update(renamed, time=time, **{"each/0": lane})
    return records, pd.DataFrame(expected.values(), pd.MultiIndex.from_tuples(expected))


def assert_holds(frame, expected):
    assert list(frame)[:6] == ["run", "step", "time", "config/algo", "config/lr", "config/seed"]
    assert (set(frame["config/lr"]), frame.run.nunique()) == ({0.0003}, 3)
    found = frame.set_index(["config/seed", "step"]).drop(
        columns=["run", "config/algo", "config/lr"]
    )
    pd.testing.assert_frame_equal(
        found, expected, check_like=True, check_names=False, check_dtype=False, check_exact=True
    )


@pytest.mark.parametrize("writers", [[Jsonl], [Csv], [TensorBoard], [Jsonl, Csv, TensorBoard]])
@pytest.mark.parametrize("seed", range(2))
def test_every_writer_gives_the_same_frame(tmp_path, writers, seed):
    records, expected = random_records(seed)
    for writer in writers:
        write_all(writer(tmp_path), records)
    assert_holds(jm.read_runs(tmp_path, repeats="last"), expected)


@pytest.mark.parametrize("writer", [Jsonl, Csv, TensorBoard])
def test_runs_in_a_bucket(tmp_path, bucket, writer):  # noqa: F811
    import fsspec

    records, expected = random_records(0)
    write_all(writer(tmp_path / "sweep"), records)
    if writer is not TensorBoard:  # a run that is still being written lies in parts
        first = next((tmp_path / "sweep").glob(f"*/metrics.{writer.__name__.lower()}"))
        text = first.read_bytes()
        first.write_bytes(text[:500])
        first.with_name(f"{first.name}.{500:012}").write_bytes(text[500:])
    fsspec.url_to_fs(bucket)[0].put(str(tmp_path / "sweep"), f"{bucket}/sweep", recursive=True)
    frame = jm.read_runs(f"{bucket}/sweep", repeats="last")
    assert_holds(frame, expected)
    name = frame.run[0]
    np.testing.assert_equal(
        jm.read_run(f"{bucket}/sweep/{name}")["loss"],
        jm.read_run(tmp_path / "sweep" / name)["loss"],
    )
    with pytest.raises(FileNotFoundError, match="no folder s3://"):
        jm.read_runs(f"{bucket}/typo")


@pytest.mark.parametrize("writer", [Jsonl, Csv, TensorBoard])
def test_copies_stay_out_of_every_part_in_a_bucket(bucket, writer):  # noqa: F811
    with jm.Reporter([writer(bucket)]) as reporter:
        for step in range(1, 13):
            reporter.write({"loss": 1}, step, against={"frames": 100 * step})
            if step > 9:
                reporter.flush()
        assert any(
            x.file.name[-12:].isdecimal() for x in storage.list_entries(storage.locate(bucket))
        )
        frame = jm.read_runs(bucket)
    assert list(frame) == ["run", "step", "time", "frames", "loss"]
    assert frame.step.tolist() == list(range(1, 13))


@pytest.mark.parametrize("name", ["metrics-v1.jsonl", "metrics-v1.csv"])
def test_released_samples(name):
    frame = jm.read_runs(FORMATS / name)
    assert frame.step.tolist() == [10, 3_000_000_000]
    assert frame.time.tolist() == [1_700_000_000.5, 1_700_000_001.5]
    assert frame["episode/count"].tolist() == [2**53 + 1, pd.NA]
    first = frame.iloc[0, 3:].drop(["episode/count", "note"], errors="ignore").dropna().to_dict()
    assert first == {
        "_nonfinite/loss": 2,
        "größe": 1.5,
        "loss": 0.1,
        "peak": -INF,
        "per_agent/0": 1,
        "per_agent/2": 3,
        "solved": 1,
    }


def test_large_pictures_are_neither_columns_nor_opened(tmp_path):
    video, frame = np.zeros((20, 32, 32, 3), np.uint8), np.ones((64, 64, 3), np.uint8)
    write_all(Jsonl(tmp_path), [Record(1, {"loss": 2.0, "video": video, "frame": frame})])
    np.testing.assert_array_equal(jm.read_run(tmp_path)["video"][1], [video])
    shutil.rmtree(tmp_path / "metrics.arrays")
    assert jm.read_runs(tmp_path).iloc[0, 3:].to_dict() == {"loss": 2}


def test_long_log_keeps_every_digit_and_its_line_numbers(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 100, 3000)
    file = log(tmp_path, dict(enumerate(values))) / "metrics.jsonl"
    np.testing.assert_array_equal(jm.read_runs(tmp_path)["return"], values)
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert len(jm.read_runs(tmp_path)) == 2999
    for line, cause in [(b"{\n", "damaged"), (b'{"version":99}\n', "format version 99")]:
        file.write_bytes(whole + line)
        with pytest.raises(ValueError, match=f"Line 3001 of .*{cause}"):
            jm.read_runs(tmp_path)


def test_released_layouts(tmp_path):
    root = tmp_path / "all"
    for run in (None, 0, "eval", "ppo_seed_1"):
        log(root, {1: 1}, run=run)
    log(root / "deep/down", {1: 1}, run=2)
    log(root / ".trash", {1: 1})
    shutil.copy(root / "metrics.jsonl", root / "deep/metrics.superseded.jsonl")
    (root / "deep/latest").symlink_to(root / "seed_0")
    (root / "deep/loop").symlink_to(root)
    (root / "linked").symlink_to(log(tmp_path / "elsewhere", {1: 1}))
    seeds = jm.read_runs(root).set_index("run")["config/seed"]
    assert sorted(seeds.index[seeds.isna()]) == ["all", "eval", "linked"]
    assert seeds.dropna().to_dict() == {"deep/down/seed_2": 2, "ppo_seed_1": 1, "seed_0": 0}


def test_a_lane_keeps_its_seed_in_a_job_that_has_one(tmp_path):
    for run in (0, "ppo_seed_1", "eval"):
        log(tmp_path, {1: 1}, run=run, config={"seed": 42})
    assert jm.read_runs(tmp_path)["config/seed"].tolist() == [42, 1, 0]


def test_several_folders(tmp_path):
    a, b = (log(tmp_path / name, {1: 1}, run=0) for name in "ab")
    assert jm.read_runs([a, b]).run.tolist() == ["a/seed_0", "b/seed_0"]
    assert jm.read_runs({"x": a}).run.tolist() == ["x/seed_0"]


def test_another_tools_json_lines(tmp_path):
    lines = [
        {"config": {"lr": 0.1}},
        {"frames": 10, "eval": {"return": "1.5", "video": [1, 2]}, "step": 1, "name": "x"},
        {"frames": 20.0, "eval": {"return": NAN}, "time": 3},
        {"frames": 30, "eval": {"return": None}, "done": True},
    ]
    text = "\n".join(map(json.dumps, lines)) + '\n{"frames": 40, "ev'
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.warns(UserWarning, match="1 line.* no 'frames' .* from line 1"):
        frame = jm.read_runs(tmp_path, step="frames")
    expected = {
        "step": [10, 20, 30],
        "time": [NAN, 3, NAN],
        "_nonfinite/eval/return": [NAN, 1, NAN],
        "done": [NAN, NAN, 1],
        "eval/return": [1.5, NAN, NAN],
        "results/step": [1, NAN, NAN],
    }
    np.testing.assert_equal(frame.drop(columns="run").to_dict("list"), expected)
    with pytest.raises(ValueError, match="no column 'epoch', only 'config/lr'"):
        jm.read_runs(tmp_path, step="epoch")


def test_another_tools_event_files_keep_every_point(tmp_path):
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path))
    for step in range(10_050):  # TensorBoard's own reader samples at most 10,000
        writer.add_scalar("charts/return", NAN if step == 3 else step / 2, step)
    writer.close()
    frame = jm.read_runs(tmp_path)
    np.testing.assert_array_equal(frame["charts/return"][4:], np.arange(4, 10_050) / 2)
    assert frame.step[frame["_nonfinite/charts/return"] == 1].tolist() == [3]


def test_cut_and_damaged_event_files(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(step, {"loss": 1.0}) for step in (1, 2, 3)])
    (file,) = tmp_path.glob("*tfevents*")
    whole = file.read_bytes()
    for cut in range(1, 30):
        file.write_bytes(whole[:-cut])
        assert jm.read_run(tmp_path)["loss"][0].tolist() == [1, 2]
    file.write_bytes(whole.replace(np.float32(1).tobytes(), np.float32(2).tobytes(), 1))
    with pytest.raises(ValueError, match="damaged before byte"):
        jm.read_runs(tmp_path)


def read_csv(folder, text):
    (folder / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return {key: [x.tolist() for x in curve] for key, curve in jm.read_run(folder).items()}


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,won\n1,0.1,1\n2000,,0\n",
        "\ufeffstep,loss,won\r\n1,0.1,TRUE\r\n2000,,FALSE",
        '"step","loss","won",""\n"1","1.00E-01","1",""\n,,,\n"2E+03","","0",""\n\n',
        ",step, loss ,won,note\n0,1.0, 0.1,1,a b\n1,2000,N/A,0\n",
        "step, time, origin_step, version, loss, won\n1, , , 1, 0.1, 1\n  \n2000, , , 1, , 0\n",
        "\nstep,loss,won\r1,0.1,1\r2000,,0\r",
    ],
)
def test_csv_as_it_is_saved(tmp_path, text):
    assert read_csv(tmp_path, text) == {"loss": [[1], [0.1]], "won": [[1, 2000], [1, 0]]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step,loss\n1,2\n".encode("utf-16"), "must be UTF-8"),
        ('step,loss\n1,2\n2,"0,5"\n', "Row 3 .* '0,5' under 'loss'.*decimal point"),
        ("step,loss\n1,(3)\n2,3\n", r"'\(3\)' under 'loss'"),
        ('step,loss\n"1,000",2\n', "Row 2 .* '1,000' under 'step'"),
        ("step,loss\n1.5,2\n", "whole numbers"),
        ("step,loss,loss\n1,2,3\n", "two columns named 'loss'"),
        ("step,loss\n1,2,3\n", "Expected 2 fields in line 2"),
        ("step,time,origin_step,version\n1,0,,99\n", "version 99.*Upgrade"),
    ],
)
def test_csv_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        read_csv(tmp_path, text)
    assert "delete" not in str(raised.value)


@pytest.mark.parametrize(
    ("row", "warning"),
    [("2,#NAME?\n", "'#NAME\\?' in row 3"), (",5\n", "no 'step'"), ("2", "unfinished")],
)
def test_csv_cells_that_are_left_out_warn(tmp_path, row, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read_csv(tmp_path, f"step,loss\n1,2\n{row}") == {"loss": [[1], [2]]}


def test_csv_that_a_spreadsheet_has_formatted_warns(tmp_path):
    with pytest.warns(UserWarning, match="left out. Row 2 .* '12%' under 'won'"):
        assert read_csv(tmp_path, "step,loss,won\n1,2,12%\n") == {"loss": [[1], [2]]}


@pytest.mark.parametrize(
    "rows", ["1,0,5 1,1,7", "1,0,5 1,1,7 2,0,5 2,1,7", "1,0,5 2,0,5 1,1,7 2,1,7"]
)
def test_a_table_of_several_seeds_is_not_taken_for_one_run(tmp_path, rows):
    (tmp_path / "one.csv").write_text("step,seed,return\n1,0,5\n1,0,7\n")
    assert jm.read_runs(tmp_path)["return"].tolist() == [6]
    (tmp_path / "one.csv").write_text("\n".join(["step,Seed,return", *rows.split()]))
    with pytest.raises(ValueError, match="several seeds at each step"):
        jm.read_runs(tmp_path)


def test_layers_give_columns_however_many_they_are(tmp_path):
    metrics = jm.Metrics({"heads": jm.By("layer", jm.Mean(shape=(4,)), 24)})
    values = np.arange(96.0).reshape(24, 4)
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        reporter.report(metrics.update({"heads": values, "layer": np.arange(24)}), 1)
    row = jm.read_runs(tmp_path).iloc[0, 3:]
    assert list(row.items()) == [(f"heads/{i}/{j}", x) for (i, j), x in np.ndenumerate(values.T)]


@pytest.mark.parametrize("writer", [Jsonl, Csv])
def test_arrays_across_batches_of_lines(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(jsonl_reader, "LINES_AT_ONCE", 7)
    monkeypatch.setattr(csv_reader, "_CELLS_AT_ONCE", 40)
    monkeypatch.setattr(storage, "_BLOCK_SIZE", 1000)
    random, records, expected = np.random.default_rng(0), [], []
    for step in range(60):
        values = random.choice([0.1, 2, INF, NAN], (2, 1 + step // 25), p=[0.6, 0.3, 0.05, 0.05])
        results = {"a": values} if step % 4 else {}
        records.append(Record(step, results | {"n": step}))
        elements = np.ndenumerate(values) if results else []
        expected.append({f"a/{i}/{j}": x for (i, j), x in elements} | {"n": step})
    write_all(writer(tmp_path), records)
    found = jm.read_runs(tmp_path).iloc[:, 3:]
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected), check_like=True, check_exact=True)


def test_secrets_in_old_folders_and_in_frames_are_not_passed_on(tmp_path, capsys):
    for n in range(2):
        folder = log(tmp_path / f"hf_token=hunter{n}", {1: n})
        config = {"hf_token": f"hunter{n}", "db": "mysql://me:hunter@host"}
        fields = {"version": 1, "run": None, "run_config": config, "config": config, "earlier": []}
        (folder / "metrics.config.json").write_text(json.dumps(fields))
    frame = jm.read_runs(tmp_path)
    assert frame.run.tolist() == ["hf_token=REDACTED", "hf_token=REDACTED (2)"]
    table = jm.compare(frame.assign(**{"config/api_key": "hunter"}), "return", by=["api_key", "db"])
    (folder / "metrics.jsonl").write_text("notes\n")
    with pytest.raises(ValueError, match="Line 1") as raised:
        jm.read_runs(tmp_path)
    warnings.simplefilter("default")
    assert main(["status", str(tmp_path)]) == main(["compare", str(tmp_path), "--key=return"]) == 0
    shown = [frame.to_csv(), table.to_csv(), jm.read_status(tmp_path).to_csv(), str(raised.value)]
    assert "hunter" not in "".join([*shown, *capsys.readouterr()])


def test_a_table_beside_the_runs_is_passed_over(tmp_path):
    (tmp_path / "table.csv").write_text("lr,iqm\n1,2\n")
    with pytest.raises(ValueError, match=r"table\.csv has no column 'step'"):
        jm.read_runs(tmp_path)
    log(tmp_path, {1: 1}, run=0)
    with pytest.warns(UserWarning, match=r"left out.*table\.csv"):
        assert jm.read_runs(tmp_path).run.tolist() == ["seed_0"]
    (tmp_path / "table.csv").write_text("step,return\n1,2\n2,(3)\n")
    with pytest.raises(ValueError, match="Row 3"):  # a log that is damaged is no stray
        jm.read_runs(tmp_path)


def test_a_log_with_no_record_yet_is_no_error(tmp_path):
    log(tmp_path, {1: 1}, run=0)
    for seed, name in enumerate(["metrics.jsonl", "metrics.csv", "events.out.tfevents.1"], 1):
        (tmp_path / f"seed_{seed}").mkdir()
        (tmp_path / f"seed_{seed}" / name).touch()
    with pytest.warns(UserWarning, match="3 run.* no record yet"):
        assert jm.read_runs(tmp_path).run.tolist() == ["seed_0"]
    with pytest.warns(UserWarning, match="3 run.* stop logging .*'seed_1', 'seed_2' and 'seed_3'"):
        assert jm.compare(tmp_path, "return", by="run").incomplete.tolist() == [3]


@pytest.mark.slow
def test_released_calls_need_no_pandas(tmp_path):
    log(tmp_path, {1: 1})
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["pandas", "tensorboard", "fsspec"]))
        import jaxmetrics as jm
        assert list(jm.read_run(".")) == ["return"] and "matplotlib" not in sys.modules
        jm.plot_runs(".")
        jm.read_runs(".")
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stderr.strip().endswith(b"Run: pip install pandas")
