import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxmetrics as jm
from jaxmetrics.analysis.plot.curves import plot_runs
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Jsonl
from tests.analysis.sweeps import log, notes, run_frame, titles
from tests.writers.samples import INF, write_all


def labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def lines(figure):
    return [line.get_xydata().tolist() for line in figure.axes[0].lines]


def test_seeds_are_one_run_that_an_outlier_does_not_move(tmp_path):
    for seed, value in enumerate([1, 2, 4, 1000]):
        log(tmp_path / "ppo", {0: 0, 10: value}, run=seed)
    figure = plot_runs(tmp_path / "ppo")
    assert lines(figure)[0] == [[0, 0], [10, 3]]
    assert labels(figure) == ["ppo (4 seeds)"]
    assert figure.legends[0].get_title().get_text() == "interquartile mean and 95% interval"
    (band,) = figure.axes[0].collections
    assert band.get_paths()[0].contains_point((9.99, 3))


def test_a_narrow_range_is_labelled_with_its_own_values(tmp_path):
    figure = plot_runs(log(tmp_path, {1: 1, 2: 0.99995}))
    figure.draw_without_rendering()
    assert "0.99995" in [label.get_text() for label in figure.axes[0].get_yticklabels()]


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
    assert notes(panel) == (
        "a: only 2 of 3 seeds have this key, not 'a/seed_2' "
        "a: 5 non-finite values skipped in 'a/seed_2' "
        "a: 1 infinite value in 'a/seed_0'"
    )


def test_runs_side_by_side_keep_apart(tmp_path):
    first, second = log(tmp_path / "a/run", {1: 1}), log(tmp_path / "b/run", {1: 2})
    log(second, {1: 3}, run="eval")
    figure = plot_runs([first, second])
    assert labels(figure) == [str(first), str(second), f"{second}/eval"]
    assert lines(figure) == [[[1, 1]], [[1, 2]], [[1, 3]]]
    assert len({line.get_color() for line in figure.axes[0].lines}) == 3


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


def test_control_characters_give_a_valid_svg(tmp_path):
    name = "a\x00\x1b\ufffe--><b"
    write_all(Jsonl(tmp_path), [Record(1, {name: 1, "x\x01": 2, f"_nonfinite/{name}": 1})])
    figure = plot_runs({"\x07\ud800": tmp_path}, x="x\x01", out=tmp_path / "plot.svg")
    assert (titles(figure), labels(figure)) == ([r"a\x00\x1b\ufffe--><b"], [r"\x07\ud800"])
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_sweep_has_a_band_for_each_config(tmp_path):
    for lr in (1e-2, 1e-5, 3e-4):
        for seed in range(4):
            log(tmp_path, {0: 0, 1: lr * seed}, run_config={"lr": lr, "n": 1, "seed": seed})
    expected = [f"lr={lr} (4 seeds)" for lr in (1e-5, 3e-4, 1e-2)]
    for runs in (tmp_path, jm.read_runs(tmp_path), sorted(tmp_path.iterdir())):
        for by in (None, "lr"):
            figure = plot_runs(runs, by=by)
            assert (labels(figure), titles(figure)) == (expected, ["return"])
            ends = [line[-1][1] for line in lines(figure)[::5]]
            assert ends == pytest.approx([1.5e-5, 4.5e-4, 1.5e-2])
    with pytest.raises(ValueError, match="differ in 'lr'"):
        plot_runs(tmp_path, by="n")


def test_named_lanes_are_seeds(tmp_path):
    for name in ("ppo", "dqn", "my sac"):
        for seed in range(4):
            log(tmp_path, {0: 0, 1: seed}, run=f"{name}_seed_{seed}")
    for runs in (tmp_path, jm.read_runs(tmp_path)):
        figure = plot_runs(runs)
        assert labels(figure) == ["dqn (4 seeds)", "my sac (4 seeds)", "ppo (4 seeds)"]
        assert len(figure.axes[0].collections) == 3


def test_folders_under_one_label_are_seeds(tmp_path):
    folders = [log(tmp_path / name, {1: value}) for value, name in enumerate("xyz")]
    figure = plot_runs({"b": folders[:2], "a": folders[2]})
    assert (labels(figure), lines(figure)[0]) == (["b (2 seeds)", "a"], [[1, 0.5]])


def test_a_run_without_a_seed_is_not_one_of_them(tmp_path):
    for run in (None, 0, 1):
        log(tmp_path / "a", {1: 1}, run=run)
    assert sorted(labels(plot_runs(tmp_path / "a"))) == ["a (2 seeds)", "a (no seed)"]


def test_a_panel_for_each_task_with_constant_colours(tmp_path):
    for algo, env, value in [("a", "pong", 1), ("b", "pong", 2), ("b", "boxing", 3)]:
        log(tmp_path, {1: value}, run=algo, run_config={"env": env})
    figure = plot_runs(tmp_path, task="env")
    boxing, pong = figure.axes
    assert (titles(figure), labels(figure)) == (["boxing", "pong"], ["a", "b"])
    assert (boxing.get_ylabel(), lines(figure)) == ("return", [[[1, 3]]])
    assert boxing.lines[0].get_color() == pong.lines[1].get_color() != pong.lines[0].get_color()


def test_a_seed_that_stops_early_is_noted(tmp_path):
    for seed, end in enumerate([1000, 1000, 990, 1000, 100]):
        log(tmp_path, {0: 0, end: 1}, run=seed)
    note = notes(plot_runs({"a": tmp_path}).axes[0])
    assert note == "a: 1 of 5 seeds stopped early ('a/seed_4'), so the band ends at 100"


def test_a_note_names_the_first_few_of_many_runs(tmp_path):
    for seed in range(6):
        log(tmp_path, {500 if seed else 0: 0, 1000: 1}, run=seed)
    assert notes(plot_runs(tmp_path, by="run").axes[0]).endswith(
        "5 of 6 seeds started late ('seed_1', 'seed_2', 'seed_3' and 2 more), "
        "so the band starts at 500"
    )


def test_smoothing_is_unbiased_from_the_first_point(tmp_path):
    noise = np.random.default_rng(0).normal(5, 1, 50)
    log(tmp_path, dict.fromkeys(range(50), 3e-4), run="constant")
    log(tmp_path, dict(enumerate([*noise[:9], INF, *noise[9:]])), run="noisy")
    constant, noisy, _ = plot_runs(tmp_path, smooth=0.9).axes[0].lines
    assert set(constant.get_ydata()) == {3e-4}
    expected = pd.Series(noise).ewm(alpha=0.1).mean()
    np.testing.assert_allclose(noisy.get_ydata(), np.insert(expected, 9, INF))


@pytest.mark.parametrize("smooth", [0, 0.9])
def test_a_huge_first_loss_flattens_nothing(smooth):
    losses = np.append(10_000, np.linspace(3, 2, 99))
    (panel,) = plot_runs(run_frame("a", dict(enumerate(losses))), smooth=smooth).axes
    curve, triangle = panel.lines
    expected = pd.Series(losses[1:]).ewm(alpha=1 - smooth).mean()
    np.testing.assert_allclose(curve.get_ydata(), expected)
    assert (triangle.get_marker(), triangle.get_xdata().tolist()) == ("^", [0])
    assert panel.get_ylim()[1] < 3.1
    assert notes(panel) == "1 first value off the axis, as far as 10,000, in 'a'"


@pytest.mark.parametrize(("at", "options"), [(1, {}), (50, {}), (0, {"log": "y"})])
def test_a_later_spike_stays_on_the_axis_and_so_does_any_on_a_log_axis(at, options):
    losses = np.where(np.arange(100) == at, 10_000, 3)
    (panel,) = plot_runs(run_frame("a", dict(enumerate(losses))), **options).axes
    assert panel.get_ylim()[1] >= 10_000 and not notes(panel)


def test_steps_are_chosen_before_smoothing():
    runs = run_frame("a", {0: 9, 10: 9, 20: 2, 30: 2, 40: 9})
    runs["_nonfinite/return"] = [1, 0, 0, 0, 0]
    figure = plot_runs(runs, steps=(20, 30), smooth=0.9)
    assert (lines(figure), notes(figure.axes[0])) == ([[[20, 2], [30, 2]]], "")
    assert lines(plot_runs(runs, steps=(None, 5))) == [[[0, 9]]]


@pytest.mark.parametrize("interval", ["calibrated", "percentile"])
def test_the_band_is_compares_interval_and_the_axis_fits_the_seeds(interval):
    runs = pd.concat(
        run_frame(f"s{seed}", {0: 1, 10: y}, seed=seed, lr=1) for seed, y in enumerate([1, 2, 4])
    )
    row = jm.compare(runs, "return", by="lr", interval=interval).iloc[0]
    (panel,) = plot_runs(runs, by="lr", interval=interval).axes
    x, y = panel.collections[0].get_paths()[0].vertices.T
    assert [y[x == 10].min(), y[x == 10].max()] == pytest.approx([row.low, row.high], abs=0.2)
    assert panel.get_ylim() == pytest.approx((1, 4), abs=0.2)


def test_a_band_that_goes_below_zero_does_not_stretch_a_log_axis():
    runs = pd.concat(run_frame(f"seed_{n}", {0: -1, 1: 1 + n, 2: 9}, seed=n) for n in range(2))
    assert 0.5 < plot_runs(runs, log="y").axes[0].get_ylim()[0] <= 1


def test_a_key_that_ends_is_told_from_a_run_that_does():
    points = dict.fromkeys(range(100), 1)
    ends = dict.fromkeys(range(30), 1)
    curves = [points, ends, dict.fromkeys(points) | ends]
    runs = pd.concat(run_frame(f"seed_{n}", each, seed=n) for n, each in enumerate(curves))
    note = notes(plot_runs(runs).axes[0])
    assert "stopped early ('seed_1')" in note and "went on without this key ('seed_2')" in note


def test_other_x_axes(tmp_path):
    records = [Record(step, {"return": step}, time=1e9 + 2 * step) for step in (1, 2, 3, 4)]
    records += [Record(s, {"frames": 100 * s}, time=1e9 + 2 * s) for s in (1, 3)]
    write_all(Jsonl(tmp_path), records)
    by_time, by_frames = (
        plot_runs(tmp_path, keys="return", x="time"),
        plot_runs(tmp_path, x="frames"),
    )
    assert lines(by_time) == [[[0, 1], [2, 2], [4, 3], [6, 4]]]
    assert (lines(by_frames), titles(by_frames)) == ([[[100, 1], [200, 2], [300, 3]]], ["return"])
    assert [f.axes[0].get_xlabel() for f in (by_time, by_frames)] == ["time (s)", "frames"]
    log(tmp_path, {1: 1}, run="other")
    note = notes(plot_runs(tmp_path, x="frames").axes[0])
    assert note == "other: 'other' left out, with no frames for this key"


def test_log_axes_say_what_they_hide(tmp_path):
    (panel,) = plot_runs({"a": log(tmp_path, {1: 1, 10: -1, 100: 5})}, log="xy").axes
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")
    assert notes(panel) == "1 value of 0 or less off the log axis in 'a'"


@pytest.mark.parametrize(("low", "high"), [(2.3, 4.5), (0.9, 8), (0.03, 3), (1e-6, 1)])
def test_a_log_axis_has_labels_to_read_values_by(tmp_path, low, high):
    axis = plot_runs(log(tmp_path, {1: high, 2: low}), log="y").axes[0].yaxis
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    assert len({label.get_text() for at, label in ticks if low <= at <= high}) >= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smooth": 10}, "below 1"),
        ({"log": True}, "'x', 'y' or 'xy'"),
        ({"x": "t"}, "x axis"),
        ({"steps": 100}, "first and the last step"),
        ({"steps": (5, None)}, "last is at 1"),
        ({"interval": "t"}, "'calibrated' or 'percentile'"),
        ({"out": "-"}, "not a file"),
        ({"out": "memory://a.png"}, "is a URL"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((KeyError, ValueError), match=message):
        plot_runs(log(tmp_path, {1: 1}), **options)


def test_missing_matplotlib_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        plot_runs(tmp_path)
