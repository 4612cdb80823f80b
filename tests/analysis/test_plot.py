import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from jaxmetrics.analysis.cli import main
from jaxmetrics.analysis.plot import plot_runs
from jaxmetrics.analysis.seeds import across_seeds
from jaxmetrics.core.record import Record
from jaxmetrics.writers import Jsonl
from tests.writers.samples import INF, every_kind, write_all


def log(folder, points, run=None, key="return"):
    write_all(Jsonl(folder), [Record(step, {key: y}, run=run) for step, y in points.items()])
    return folder


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


def labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def lines(figure):
    return [line.get_xydata().tolist() for line in figure.axes[0].lines]


@pytest.mark.parametrize("count", [2, 3, 8, 13])
def test_band_agrees_with_scipy(count):
    values = np.random.default_rng(count).normal(size=(count, 600))
    curves = [(np.arange(600), seed) for seed in values]
    band = across_seeds(curves)
    np.testing.assert_allclose(band.middle, stats.trim_mean(values, 0.25), atol=1e-12)
    interval = stats.bootstrap(
        (values[:, ::50],),
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis),
        method="percentile",
        rng=0,
    ).confidence_interval
    np.testing.assert_allclose([band.low[::50], band.high[::50]], interval, atol=0.15)
    np.testing.assert_array_equal(across_seeds(curves[::-1]), band)


def test_seeds_are_one_run_that_an_outlier_does_not_move(tmp_path):
    for seed, value in enumerate([1, 2, 4, 1000]):
        log(tmp_path / "ppo", {0: 0, 10: value}, run=seed)
    figure = plot_runs(tmp_path / "ppo")
    assert lines(figure)[0] == [[0, 0], [10, 3]]
    assert labels(figure) == ["ppo (4 seeds: interquartile mean, 95% interval)"]
    (band,) = figure.axes[0].collections
    assert band.get_paths()[0].contains_point((9.99, 3))


def test_seeds_with_other_steps_are_compared_where_all_have_data(tmp_path):
    log(tmp_path, {0: 0, 10: 10, 20: 20, 30: 30}, run=0)
    log(tmp_path, {15: 35, 5: 15}, run=1)
    middle, longer, shorter = lines(plot_runs(tmp_path))
    assert middle == [[5, 10], [10, 17.5], [15, 25]]
    assert (longer[-1], shorter) == ([30, 30], [[5, 15], [15, 35]])


def test_seeds_that_never_overlap_are_still_drawn(tmp_path):
    log(tmp_path, {1: 1}, run=0)
    log(tmp_path, {2: 2}, run=1)
    assert lines(plot_runs(tmp_path)) == [[], [[1, 1]], [[2, 2]]]


def test_divergence_is_visible(tmp_path):
    log(tmp_path, {1: 1, 2: INF}, run=0)
    log(tmp_path, {1: 3, 2: 3}, run=1)
    write_all(Jsonl(tmp_path), [Record(2, {"_nonfinite": {"return": 5, "loss": 1}}, run=2)])
    figure = plot_runs({"a": tmp_path})
    assert titles(figure) == ["_nonfinite/loss", "return"]
    panel = figure.axes[1]
    np.testing.assert_equal(panel.lines[0].get_ydata(), [2, np.nan])
    assert [line.get_xdata().tolist() for line in panel.lines if line.get_marker() == "^"] == [[2]]
    assert panel.texts[0].get_text().splitlines() == [
        "a: only 2 of 3 seeds have this key",
        "a: 5 non-finite values skipped",
    ]


def test_runs_side_by_side_keep_apart(tmp_path):
    first, second = log(tmp_path / "a/run", {1: 1}), log(tmp_path / "b/run", {1: 2})
    log(second, {1: 3}, run="eval")
    figure = plot_runs([first, second])
    assert labels(figure) == [str(first), str(second), f"{second}/eval"]
    assert lines(figure) == [[[1, 1]], [[1, 2]], [[1, 3]]]
    assert len({line.get_color() for line in figure.axes[0].lines}) == 3


def test_choice_of_keys(tmp_path):
    copy = Record(1, {"vs_episode/count/loss": 1}, origin_step=10)
    write_all(Jsonl(tmp_path), [every_kind(), copy, Record(20, {"vs_random/loss": 1})])
    by_default = ["episode/count", "größe", "loss", "peak", "per_agent/0", "per_agent/2", "solved"]
    assert titles(plot_runs(tmp_path)) == [*by_default, "vs_random/loss"]
    chosen = plot_runs(tmp_path, keys=["vs_episode", ("per_agent", 2), "episode"])
    assert titles(chosen) == ["vs_episode/count/loss", "per_agent/2", "episode/count"]
    assert [axes.get_xlabel() for axes in chosen.axes] == ["episode/count", "step", "step"]
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        plot_runs(tmp_path, keys="los")


def test_too_many_curves_warn(tmp_path):
    with pytest.warns(UserWarning, match="first 24 of 25"):
        assert len(plot_runs(log(tmp_path, {1: np.arange(25)})).axes) == 24


def test_two_runs_in_one_log_warn(tmp_path):
    write_all(Jsonl(tmp_path), [Record(step, {"a": 1}) for step in (1, 2, 1, 2)])
    with pytest.warns(UserWarning, match="may mix two runs"):
        plot_runs(tmp_path)


def test_nothing_to_plot(tmp_path):
    with pytest.raises(ValueError, match="no runs"):
        plot_runs([])
    with pytest.raises(ValueError, match="nothing to plot"):
        plot_runs(log(tmp_path, {1: "text"}))


def test_names_are_never_mathtext(tmp_path):
    name = r"_$\broken{$"
    write_all(Jsonl(tmp_path), [Record(1, {f"a{name}": 1, f"_nonfinite/a{name}": 1})])
    figure = plot_runs({name: tmp_path}, out=tmp_path / "new/plot.png")
    assert (titles(figure), labels(figure)) == ([f"a{name}"], [name])
    assert Image.open(tmp_path / "new/plot.png").format == "PNG"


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
    ],
)
def test_command_reports_errors_in_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    log(tmp_path / "a", {1: 1})
    assert main(["plot", *arguments]) == 1
    assert capsys.readouterr().err.startswith(f"jaxmetrics: error: {message}")


def test_missing_matplotlib_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        plot_runs(tmp_path)
