import json
import math

import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from tests.analysis.compare.rliable_answers import ANSWERS, THRESHOLDS, curves_of
from tests.analysis.sweeps import notes, run_frame, score_frame

CASES = json.loads(ANSWERS.read_text())["cases"]
each_case = pytest.mark.parametrize("case", CASES, ids=["3 by 5", "5 by 7", "10 by 26"])


def plot(runs, **options):
    return jm.plot_comparison(runs, "return", **{"by": "algo", "task": "env"} | options).axes[0]


@each_case
def test_profiles_agree_with_rliable(case):
    runs = score_frame({name: each["scores"] for name, each in case.items()})
    panel = plot(runs, kind="profile", interval="percentile")
    for expected, line, band in zip(case.values(), panel.lines, panel.collections, strict=True):
        x, y = line.get_data()
        shares = y[np.searchsorted(x[1:], THRESHOLDS)]
        assert shares == pytest.approx(expected["profile"])
        heights = np.linspace(-0.01, 1.01, 2000)
        for at, share, *ends in zip(THRESHOLDS, shares, *expected["profile_interval"], strict=True):
            inside = heights[band.get_paths()[0].contains_points([(at, h) for h in heights])]
            found = inside[[0, -1]] if inside.size else [share, share]
            assert list(found) == pytest.approx(ends, abs=1 / np.size(expected["scores"]) + 1e-3)


@each_case
def test_curves_agree_with_rliable(case):
    scales = 10.0 ** np.arange(len(case["a"]["scores"][0]))  # which normalizing must undo
    runs = pd.concat(
        score_frame(
            {name: curves_of(each["scores"])[..., step] * scales for name, each in case.items()}
        ).assign(step=step)
        for step in range(3)
    )
    normalize = {env: (0, x) for env, x in enumerate(scales)}
    panel = plot(runs, kind="curves", normalize=normalize, interval="percentile")
    assert panel.get_ylabel().replace("\n", " ") == "normalized return: higher is better"
    for expected, line, band in zip(case.values(), panel.lines, panel.collections, strict=True):
        middle, low, high = np.array(expected["curve"])
        np.testing.assert_allclose(line.get_ydata(), middle, rtol=1e-12)
        x, y = band.get_paths()[0].vertices.T
        for step in range(3):
            ends = [y[x == step].min(), y[x == step].max()]
            assert ends == pytest.approx([low[step], high[step]], abs=0.05 * (high - low)[step])


def test_curves_name_the_runs_that_cut_them_short():
    runs = pd.concat(
        [
            run_frame("a0", {0: 0, 50: 5, 100: 10}, algo="a", env="x"),
            run_frame("a1", {0: 2, 50: 7, 100: math.inf}, algo="a", env="y"),
            run_frame("b0", {0: 0, 100: 1}, algo="b", env="x"),
        ]
    )
    with pytest.warns(UserWarning):
        panel = plot(runs, kind="curves")
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[0, 1], [50, 6]]]
    assert notes(panel) == (
        "a: 1 of 2 runs stopped early ('a1'), so the band ends at 50 "
        "a: non-finite values in 'a1' b: not drawn, since it has no run of some task"
    )


@pytest.mark.parametrize(
    ("key", "lower_is_better", "best", "way"),
    [("return", None, 5, "higher"), ("loss", None, 3, "lower"), ("return", True, 3, "lower")],
)
def test_the_best_score_goes_by_the_keys_direction(key, lower_is_better, best, way):
    runs = run_frame("r", {1: 5, 2: 3}, algo="a").rename(columns={"return": key})
    options = {"by": "algo", "score": "best", "lower_is_better": lower_is_better}
    (panel,) = jm.plot_comparison(runs, key, **options).axes
    assert panel.lines[0].get_xdata()[0] == best
    assert panel.get_xlabel() == f"best {key}: {way} is better"


def test_the_profile_of_a_loss_is_the_share_of_runs_below():
    runs = score_frame({"a": np.array([[1.0], [2.0], [4.0], [8.0]])})
    (line,) = plot(runs, kind="profile", lower_is_better=True).lines
    x, y = line.get_path().vertices.T
    assert np.interp([0.9, 1.5, 3, 6, 8.1], x, y).tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_interval_plot_shows_the_table():
    scores = np.random.default_rng(0).normal(size=(2, 5, 3))
    runs = score_frame({"a": scores[0], "b": scores[1], "c": np.full((1, 3), math.inf)})
    with pytest.warns(UserWarning, match="3 run.* had non-finite"):
        table, panel = jm.compare(runs, "return", by="algo", task="env"), plot(runs)
    assert [label.get_text() for label in panel.get_yticklabels()] == ["a", "b", "c"]
    np.testing.assert_equal([line.get_xdata()[0] for line in panel.lines], table.iqm.to_numpy())
    bars = [bar.get_paths()[0].get_extents().intervalx for bar in panel.collections[:2]]
    np.testing.assert_allclose(bars, table[["low", "high"]][:2])
    assert notes(panel) == "c: no score; non-finite values in 'c/0/0', 'c/1/0' and 'c/2/0'"
