import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxmetrics as jm
from jaxmetrics.analysis.cli import main
from tests.analysis.sweeps import log


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for lr in (0.001, 0.01):
        for env, scale in {"pong": 1, "boxing": 100}.items():
            for seed in range(2):
                points = {step: scale * (seed + step * lr) for step in (1000, 2000)}
                log("runs", points, run_config={"lr": lr, "env": env, "seed": seed})
    (tmp_path / "scores.json").write_text(json.dumps({"pong": [0, 10], "boxing": [0, 1000]}))
    options = "--key return --by lr --task env --normalize scores.json --baseline 1e-3"
    return ["compare", "runs", *options.split(), "--threshold", "1", "--interval=percentile"]


def test_table_in_the_terminal(sweep, capsys):
    assert main([*sweep, "--intervals", "i.png", "--profile", "p.png", "--curves", "c.svg"]) == 0
    header, _, *rows, _, direction = capsys.readouterr().out.splitlines()
    assert direction == "normalized return: higher is better"
    assert header.split()[:4] == ["lr", "runs", "iqm", "interval"]
    assert [" ".join(row.split()) for row in rows] == [
        "0.001 4 0.250 [0.200, 0.300] 0.250 0.250 0.200 0 0 0.50 never",
        "0.01 4 2.050 [2.000, 2.100] 2.050 2.050 1.550 0 0 1.00 1,000",
    ]
    assert Image.open("i.png").size != Image.open("p.png").size
    assert "<!-- normalized return: higher is -->" in Path("c.svg").read_text("utf-8")


def test_best_scores_with_all_intervals(sweep, capsys):
    assert main([*sweep, "--score", "best", "--all-intervals"]) == 0
    header, _, row, *_ = (" ".join(row.split()) for row in capsys.readouterr().out.splitlines())
    assert header == (
        "lr runs iqm interval mean interval median interval optimality_gap interval curve_mean "
        "incomplete nonfinite best_step p_better interval steps_to_threshold"
    )
    assert "0.750 [0.700, 0.800] 0.200 0 0 2,000 0.50 [" in row
    assert main([*sweep, "--score", "best", "--all-intervals", "--format", "latex"]) == 0
    assert "Optimality gap" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "seeds"),
    [
        (["lr=1e-3"], [0, 1]),
        (["lr=0.001", "lr=.1"], [0, 1, 2]),
        (["config/lr=0.001", "norm=true"], [1]),
        (["norm=False"], [0, 2]),
        (["layers=[64, 64]"], [2]),
        (["id=123456789"], [1]),
        (["note=a=b"], [0]),
        (["run=job_1"], [1]),
    ],
)
def test_where(tmp_path, capsys, where, seeds):
    for seed, lr in enumerate([0.001, float(np.float32(0.001)), 0.1]):
        config = {"lr": lr, "norm": seed == 1, "layers": [64] * seed, "id": 123456788 + seed}
        config |= {"note": "c" if seed else "a=b", "seed": seed}
        log(tmp_path / f"job_{seed}", {1: 1}, config=config)
    where = [f"--where={condition}" for condition in where]
    assert main(["compare", str(tmp_path), "--key=return", "--by=seed", *where]) == 0
    assert [int(row.split()[0]) for row in capsys.readouterr().out.splitlines()[2:-2]] == seeds


@pytest.mark.parametrize("condition", ["seed", "seed!=2", "lr>=0.1"])
def test_where_takes_only_equalities(capsys, condition):
    with pytest.raises(SystemExit):
        main(["status", "runs", "--where", condition])
    assert "Give --where once for each value to keep" in capsys.readouterr().err


def test_where_lists_the_values_in_order(tmp_path, capsys):
    for gain in (10, "auto", 3, 0.5):
        log(tmp_path, {1: 1}, run_config={"gain": gain})
    assert main(["status", str(tmp_path), "--where=gain=3,10"]) == 1
    assert "are 0.5, 3, 10 and auto. For several values, give --where" in capsys.readouterr().err


def test_the_best_of_a_loss(tmp_path, capsys):
    log(tmp_path, {1: 9, 2: 2, 3: 4}, key="loss")
    best = ["compare", str(tmp_path), "--key=loss", "--score=best", "--format=csv"]
    for options, score, direction in [
        ([], 2, "best loss: lower"),
        (["--higher-is-better"], 9, "best loss: higher"),
        (["--normalize", "0,-1"], -2, "best normalized loss: higher"),
        (["--normalize", "(0, -1)"], -2, "best normalized loss: higher"),
    ]:
        assert main([*best, *options]) == 0
        out, err = capsys.readouterr()
        assert (pd.read_csv(io.StringIO(out)).iqm.item(), err) == (
            score,
            f"{direction} is better\n",
        )
    assert main([*best, "--normalize", "loss"]) == 1
    assert "takes two scores, such as 0,500, or a JSON file" in capsys.readouterr().err


def test_repeats(tmp_path, capsys):
    (tmp_path / "dqn.csv").write_text("step,return\n1,1\n2,2\n3,100\n3,130\n3,40\n")
    assert main(["compare", str(tmp_path), "--key=return", "--repeats=last"]) == 0
    out, err = capsys.readouterr()
    assert (out.splitlines()[2].split()[2], err) == ("40.0", "")


@pytest.mark.parametrize("damaged", ["metrics.jsonl", "metrics.config.json"])
def test_one_bad_run_does_not_hide_the_others(tmp_path, capsys, damaged):
    for seed in range(3):
        log(tmp_path, {1: seed}, run=seed, config={"lr": 1})
    (tmp_path / "seed_1" / damaged).write_text("notes\n")
    assert main(["compare", str(tmp_path), "--key=return", "--by=lr", "--where=lr=1"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[2].split()[:3] == ["1", "2", "1.00"]
    (line,) = err.splitlines()
    assert "1 run(s) cannot be read, and are left out: 'seed_1'" in line and damaged in line
    with pytest.raises(ValueError, match=damaged):
        jm.read_runs(tmp_path)
    assert main(["compare", str(tmp_path / "seed_1"), "--key=return"]) == 1


def test_csv_holds_the_frame(sweep, capsys):
    assert main([*sweep, "--format", "csv"]) == 0
    text = io.StringIO(capsys.readouterr().out)
    ranges = {"pong": (0, 10), "boxing": (0, 1000)}
    options = {
        "by": "lr",
        "task": "env",
        "baseline": 0.001,
        "threshold": 1,
        "interval": "percentile",
    }
    pd.testing.assert_frame_equal(
        pd.read_csv(text, index_col="lr"),
        jm.compare("runs", "return", normalize=ranges, **options),
        rtol=1e-14,
        check_names=False,
    )


def test_latex(sweep, capsys):
    assert main([*sweep, "--format", "latex"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == r"\begin{tabular}{lrrrrrrrrrr}"
    assert lines[2].startswith(r"lr & Runs & IQM & 95\% interval & ")
    assert lines[5].startswith("0.01 & $4$ & $2.050$ & $[2.000, 2.100]$ & ")
    assert lines[5].endswith(r"$1{,}000$ \\")


def test_plot_options(sweep):
    options = "--by lr --task env --smooth 0.5 --log y --out a.svg"
    assert main(["plot", "runs", *options.split()]) == 0
    with open("a.svg", encoding="utf-8") as file:
        picture = file.read()
    for text in ("boxing", "pong", "lr=0.01 (2 seeds)", "smoothed by 0.5", "<!-- 2000 -->"):
        assert text in picture


def test_another_step_column_and_no_config(tmp_path, capsys):
    (tmp_path / "dqn.csv").write_text("frames,score\n5,7\n")
    assert main(["compare", str(tmp_path), "--key", "score"]) == 1
    assert "no column 'step', only 'frames', 'score'" in capsys.readouterr().err
    assert main(["compare", str(tmp_path), "--key", "score", "--step", "frames"]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[:4] == ["dqn", "1", "7.00", "-"]


def test_integers_stay_whole_beside_a_row_that_lacks_them(tmp_path, capsys):
    log(tmp_path, {1: 1}, run_config={"lr": 0.1, "width": 2**53 + 1})
    log(tmp_path, {1: 1}, run="sb3")
    main(["compare", str(tmp_path), "--key=return", "--by=lr", "--by=width", "--format=csv"])
    rows = [row.split(",")[:2] for row in capsys.readouterr().out.splitlines()]
    assert rows == [["lr", "width"], ["0.1", str(2**53 + 1)], ["sb3", ""]]


@pytest.mark.slow
def test_command(tmp_path):
    log(tmp_path / "a", {1: 1, 2: 2})
    log(tmp_path / "b", {1: 1}, key="other")
    arguments = ["plot", "a", "b", "--key", "return", "--out", "out.svg"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "jaxmetrics", *arguments], cwd=tmp_path
    )
    assert printed.strip() == b"Saved out.svg"
    picture = (tmp_path / "out.svg").read_text()
    assert "<!-- return -->" in picture
    assert "<!-- other -->" not in picture


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "There is no folder typo."),
        (["a", "--key", "retrun"], "No run has a curve 'retrun'. Did you mean 'return'?"),
        (["a", "--out", "plot.xyz"], "Format 'xyz' is not supported"),
        (["a", "--out", "-"], "'-' is not a file."),
        (["empty"], "empty has no metrics.jsonl"),
        (["a", "--where", "lr2=1"], "No run has the config entry 'lr2'. Did you mean 'lr'?"),
        (["a", "--where", "lr=3"], "No run has lr=3. Its values are 1 and 2."),
        (["a", "--where", "lr=1", "--where", "n=2"], "No run has all of these at once: lr=1, n=2."),
    ],
)
def test_command_reports_errors_in_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for n in (1, 2):
        log("a", {1: 1}, run_config={"lr": n, "n": n})
    Path("empty").mkdir()
    assert main(["plot", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jaxmetrics: error: {message}")


@pytest.mark.parametrize(("steps", "last"), [("2:3", 3), (":2e0", 2), ("2:", 4)])
def test_a_range_of_steps(tmp_path, monkeypatch, steps, last):
    figures = []
    monkeypatch.setattr("jaxmetrics.analysis.plot.figures.save", lambda x, _: figures.append(x))
    folder = log(tmp_path, {step: step for step in range(1, 5)})
    assert main(["plot", str(folder), "--steps", steps, "--interval", "percentile"]) == 0
    first = 1 if steps.startswith(":") else 2
    assert figures[0].axes[0].lines[0].get_xdata().tolist() == list(range(first, last + 1))


def test_diagnose_prints_whole_sentences(tmp_path, capsys):
    for name, later in {"healthy": 3.0, "broken": 47.0}.items():
        with jm.Reporter([jm.writers.Jsonl(tmp_path / name)]) as reporter:
            for step in range(100):
                reporter.write({"loss": 3.0 if step < 50 else later}, step)
    assert main(["diagnose", str(tmp_path)]) == main(["diagnose", str(tmp_path / "healthy")]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "broken: loss rose from about 3 to 47 by step 57, and stayed up",
        "No findings.",
    ]
