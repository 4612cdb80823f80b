import base64
import contextlib
import html
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics.analysis.cli import main
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Jsonl
from tests.analysis.sweeps import log, notes, run_frame
from tests.writers.samples import write_all


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def unpacked(text, form="<f8"):
    return np.frombuffer(base64.b64decode(text), form)


def body_of(page):
    return html.unescape(page[page.index("<body>") : page.index("<script")])


@pytest.mark.parametrize(
    "options", [{}, {"smooth": 0.5, "steps": (2, 28), "interval": "percentile"}]
)
def test_the_page_shows_what_the_picture_does(options):
    random = np.random.default_rng(0)
    runs = pd.concat(
        run_frame(f"{lr}/{seed}", dict(enumerate(random.normal(lr, 1, size))), lr=lr, seed=seed)
        for lr in (1, 2)
        for seed, size in enumerate([30, 30, 20])
    )
    page = jm.to_html(runs, by="lr", **options)
    (axes,), data = jm.plot_runs(runs, by="lr", **options).axes, data_of(page)
    lines = iter(axes.lines)
    for curves, band in zip(data["panels"][0]["curves"], axes.collections, strict=True):
        x, middle, low, high = map(unpacked, curves["band"])
        line = next(lines)
        np.testing.assert_array_equal(line.get_data(), [x, middle])
        assert line.get_color() == data["colours"][curves["group"]]
        assert set(band.get_paths()[0].vertices[:, 1]) == {*low, *high}
        for _, *seed in curves["seeds"]:
            np.testing.assert_array_equal(next(lines).get_data(), list(map(unpacked, seed[:2])))
    assert "stopped early ('1/2')" in notes(axes)
    assert " ".join(re.findall("<li>(.*?)</li>", body_of(page))) == notes(axes)
    assert "thinned" not in body_of(page)


@pytest.mark.slow
def test_a_large_sweep_stays_small_and_keeps_its_spikes():
    """Each curve has more points than it may keep, so longer ones would give the same size."""
    runs, points = 100, 1000
    random, run = np.random.default_rng(0), np.repeat(np.arange(runs), points)
    frame = pd.DataFrame({f"loss_{key}": random.normal(size=run.size) for key in "abcdefghij"})
    frame = frame.assign(run=run, step=np.tile(np.arange(points), runs))
    frame["config/lr"], frame["config/seed"] = run // 10, run % 10
    frame.loc[[317, 318], "loss_a"] = [1e6, -1e6]
    page = jm.to_html(frame, by="lr")
    assert len(page.encode()) < 15e6 and "Long curves are thinned" in body_of(page)
    data = data_of(page)
    x, y = map(unpacked, data["panels"][0]["curves"][0]["seeds"][0][1:3])
    assert len(x) < points / 2 and (x[y.argmax()], x[y.argmin()]) == (317, 318)
    assert len(set(data["colours"])) == 10


@pytest.mark.parametrize("is_log_x", [False, True])
@pytest.mark.parametrize("size", [100, 101, 100_000])
def test_thinning_keeps_the_ends_and_every_lone_spike(size, is_log_x):
    x, y = np.arange(size), np.random.default_rng(0).random(size)
    spikes = [size // 50, size // 7, size // 2]
    y[spikes] = 5, -np.inf, 9
    kept = x[View(log="x" * is_log_x).points_to_keep((x + 1, y), 100)]
    assert {0, *spikes, size - 1} <= set(kept)
    assert len(kept) == 100 if size == 100 else len(kept) <= 100


def test_the_command_lists_a_damaged_run_and_draws_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        log("sweep", {1: seed, 2: 3}, run=seed, config={"same": 1, "width": 8 * seed})
    (tmp_path / "sweep/seed_1/metrics.jsonl").write_text("notes\n")
    where = [f"--where=seed={seed}" for seed in range(3)]
    assert main(["html", "sweep", "--by", "width", *where, "--out", "new/page.html"]) == 0
    out, err = capsys.readouterr()
    assert out == "Saved new/page.html\n" and len(err.splitlines()) == 1 and "'seed_1'" in err
    page = (tmp_path / "new/page.html").read_text("utf-8")
    assert re.findall(r">(seed_\d)</button>", page) == ["seed_1", "seed_0", "seed_2"]
    assert re.findall("</i><span>(.*?)</span>", page) == ["width=0", "width=16"]
    body = body_of(page)
    assert "<h1>sweep</h1>" in body and "cannot be read" in body
    assert ">width<" in body and ">same<" not in body


def titles_of(page):
    """Each panel's title, and whether it is shown at first."""
    found = re.findall("<figure( hidden)?><figcaption><span>(.*?)</span>", page)
    return {html.unescape(title): not hidden for hidden, title in found}


def test_the_page_has_every_key_unless_some_are_chosen(tmp_path):
    results = {"loss": 1.0, "lr": 0.1, "tokens": 8, "hidden": np.arange(4) / 3, "private": 0.0}
    with jm.Reporter([jm.writers.Jsonl(tmp_path)]) as reporter:
        for step in range(1, 9):
            reporter.write(
                {key: x if key == "lr" else x * step for key, x in results.items()}, step
            )
    shown = {"loss": True, "hidden": True, "lr": False, "private": False, "tokens": False}
    assert titles_of(jm.to_html(tmp_path)) == shown
    assert titles_of(jm.to_html(tmp_path, keys=["l*", "hidden/2"])) == dict.fromkeys(
        ["loss", "lr", "hidden/2"], True
    )


def test_histograms_over_time_and_the_newest_table(tmp_path):
    ids = np.array([2**40 + 1, 7])
    records = []
    for step, counts in enumerate([[0, 0, 3, 1, 0], [0, 0, 1, 1, 2], [0, 0, 0, 0, 0]]):
        results = {"sizes": np.array(counts), "raw": np.arange(100.0) + 100 * step}
        kinds = {"sizes": "histogram", "raw": "histogram"}
        if step < 2:
            results["worst"] = {"id": ids + step, "loss": np.array([9.5, 3.0])}
            kinds |= {"worst/id": "table", "worst/loss": "table"}
        records.append(Record(step, results, kinds=kinds, edges={"sizes": (0, 1, 2, 4)}))
    write_all(Jsonl(tmp_path), records)
    page = jm.to_html(tmp_path)
    assert list(titles_of(page)) == ["raw", "sizes", "worst"]
    raw, sizes = (panel["grids"][0] for panel in data_of(page)["panels"])
    assert sizes["rows"] == ["1 to 2", "2 to 4", "above 4"]
    shares = [[0.75, 0.25, np.nan], [0.25, 0.25, np.nan], [0, 0.5, np.nan]]
    np.testing.assert_equal(unpacked(sizes["values"], "<f4").reshape(3, 3), shares)
    thirds = unpacked(raw["values"], "<f4").reshape(3, 20, 3).sum(axis=1)
    np.testing.assert_allclose(thirds, np.eye(3), atol=0.02)
    cells = re.findall(r">([^<>\n]+)<", body_of(page).partition("<caption")[2])
    assert cells[:7] == ["At step 1", "id", "loss", str(2**40 + 2), "9.5", "8", "3"]
    assert list(titles_of(jm.to_html(tmp_path, keys="sizes"))) == ["sizes"]
    assert "At step 0" in jm.to_html(tmp_path, steps=(0, 0))


def test_no_folder_of_the_author_and_no_secret_is_in_the_page(tmp_path):
    root = tmp_path / "Jane Doe"
    folders = [root / name / "run" for name in ("a", "b", "c")]
    for folder in folders:
        config = {"data": f"{root}/{folder.parent.name}/train.bin", "hf_token": f"hunter2{folder}"}
        with contextlib.suppress(OSError), jm.Reporter([Jsonl(folder)], config=config) as reporter:
            reporter.write({"loss": 1.0}, 1)
            reporter.write({"loss": np.inf}, 2)
            if folder == folders[0]:
                (root / "weights.npz").read_bytes()
    (folders[2] / "metrics.jsonl").write_text(
        '{"version":1,"step":"api_key=hunter2","results":{}}\n'
    )
    for by in (None, "data"):
        with pytest.warns(UserWarning, match="cannot be read"):
            page = jm.to_html(folders, by=by)
        body = body_of(page)
        assert not re.findall(f"hunter2|Jane|Doe|{tmp_path.name}", body + str(data_of(page)))
        for text in ("…/a/run<", "…/b/train.bin<", "FileNotFoundError", "'…/weights.npz'"):
            assert text in body
        assert "Line 1 of …/c/run/metrics.jsonl" in body


def test_a_loss_that_turned_nan_is_a_problem(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        for step in range(10):
            reporter.write({"loss": 3.0 if step < 4 else np.nan}, step)
    body = body_of(jm.to_html(tmp_path))
    assert 'class="troubled"' in body and "loss was non-finite at step 4" in body


def test_names_have_their_configs_own_texts(tmp_path):
    for seed, end in enumerate([1, np.inf]):
        log(tmp_path / "sweep", {1: 1, 2: end}, run_config={"rule": "a < b", "seed": seed})
    body = body_of(jm.to_html(tmp_path / "sweep"))
    assert not re.search("%[0-9A-F]{2}", body) and "in 'rule=a < b,seed=1'" in body
    alone = body_of(jm.to_html(min((tmp_path / "sweep").iterdir())))
    assert "<h1>rule=a < b,seed=0</h1>" in alone and "sweep" not in alone


def test_the_value_of_a_key_that_has_ended_is_marked_as_old():
    runs = run_frame("a", dict.fromkeys(range(100), 1.0)).assign(loss=np.nan, accuracy=np.nan)
    runs.loc[:30, "loss"], runs.loc[::20, "accuracy"] = 0.5, 0.9
    assert re.findall(r">([\d.]+) <small>(.*?)<", jm.to_html(runs)) == [("0.5", "at step 30")]


def test_standard_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log("a", {1: 1})
    assert main(["html", "a", "--out", "-"]) == 0
    page = capsys.readouterr().out
    assert page.startswith("<!DOCTYPE html>") and page.endswith("</html>\n")
    with pytest.raises(ValueError, match="is a URL"):
        jm.to_html("a", out="s3://bucket/page.html")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_missing_plotly_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(ModuleNotFoundError, match="pip install plotly"):
        jm.to_html(log(tmp_path, {1: 1}))


def test_the_first_finding_is_the_runs_problem_as_text(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        for step in range(100):
            sizes = np.where(np.arange(24) == 17, 1.1 ** max(0, step - 50), 1)
            reporter.write({"loss": 3.0, "<b>/output/rms": sizes}, step)
    page = jm.to_html(tmp_path)
    (problem,) = re.findall("</button><p>(.*?)</p>", page)
    assert html.unescape(problem) == jm.read_status(tmp_path)["problem"].item()
    assert "layer 17" in problem
    assert problem.startswith("&lt;b&gt;/output") and 'class="troubled"' in page


def test_a_few_steps_of_a_long_run_keep_their_histograms_and_whole_tables(tmp_path):
    kinds = {"sizes": "histogram", "worst/id": "table", "worst/loss": "table"}
    results = {"sizes": np.array([0, 3, 0]), "worst": {"id": [11, 987654], "loss": [9.5]}}
    records = [Record(step, results, kinds=kinds, edges={"sizes": (0, 1)}) for step in range(1500)]
    write_all(Jsonl(tmp_path), records)
    page = jm.to_html(tmp_path, steps=(702, 706))
    (panel,) = data_of(page)["panels"]
    assert unpacked(panel["grids"][0]["values"], "<f4").tolist() == [1] * 5
    assert "987654" in page
