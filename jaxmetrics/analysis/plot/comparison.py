"""Draws the rows of a comparison: their intervals, performance profiles, or learning curves."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxmetrics.analysis.compare import aggregates, bootstrap
from jaxmetrics.analysis.compare.rows import score_rows
from jaxmetrics.analysis.compare.scores import Normalize, Scores, Scoring
from jaxmetrics.analysis.load import groups
from jaxmetrics.analysis.load.loading import Runs
from jaxmetrics.analysis.plot import figures
from jaxmetrics.analysis.plot.figures import Out, output_file
from jaxmetrics.analysis.plot.notes import listed, notes_on_span
from jaxmetrics.core.keys import Key, as_key

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_THRESHOLDS = 500

_Labelled = list[tuple[str, Scores]]


def plot_comparison(
    runs: Runs,
    key: Key,
    *,
    by: str | Iterable[str],
    kind: Literal["intervals", "profile", "curves"] = "intervals",
    task: str | None = None,
    last: float = 0.1,
    until: int | None = None,
    normalize: Normalize = None,
    out: Out = None,
    score: Literal["last", "best"] = "last",
    lower_is_better: bool | None = None,
    interval: bootstrap.Interval = "calibrated",
) -> "Figure":
    """Draws the rows of `compare`, whose arguments it shares. Needs matplotlib.

    A note under the picture names the runs that stopped early or had non-finite values, and the
    rows that could not be drawn. For each task's own curves, see `plot_runs`.

    Args:
        runs: A folder, a list of them, a dict of them by label, or the frame from `read_runs`.
        key: The curve to score.
        by: The config entry or entries that tell the rows apart.
        kind: `"intervals"` draws each row's interquartile mean with its 95% interval. `"profile"`
            draws the share of its runs that score better than each value, with a 95% interval at
            each. `"curves"` draws its interquartile mean over all tasks against the steps, with a
            95% band. That covers the steps that all its runs span, and with several tasks it is
            computed at no more than 100 of them.
        task: The config entry that names the task.
        last: The share of the steps that is scored.
        until: The step at which scores are taken.
        normalize: Each task's `(low, high)` scores, or one pair for all.
        out: A file to save the picture to. Its suffix sets the format.
        score: `"last"` to score the end of training, or `"best"` for each run's best point.
        lower_is_better: By default, the key's name says which way is better. The axis says which
            was taken.
        interval: `"calibrated"`, or rliable's `"percentile"`, which is too narrow with few seeds.

    Returns:
        The matplotlib figure.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({"run": list("abcd"), "step": 100, "config/lr": [1, 1, 2, 2]})
        >>> runs["config/seed"], runs["return"] = [0, 1, 0, 1], [1, 3, 6, 8]
        >>> figure = jm.plot_comparison(runs, "return", by="lr", out="intervals.pdf")
        >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
        ['lr=1', 'lr=2']
    """
    key = as_key(key)
    if kind not in ("intervals", "profile", "curves"):
        raise ValueError(f"kind is 'intervals', 'profile' or 'curves', but got {kind!r}.")
    figures.require_matplotlib()
    file = output_file(out)
    scoring = Scoring(score, last, until, normalize, lower_is_better, interval)
    names, scores = score_rows(runs, key, by, task, scoring)
    labelled = [(groups.label(group, names), each) for group, each in scores.items()]
    if kind == "curves":  # which show every point, and not the best ones
        quantity = dataclasses.replace(scoring, score="last").direction(key, labelled[0][1])
        figure = _curves(key, labelled, quantity)
    else:
        draw = _intervals if kind == "intervals" else _profiles
        figure = draw(labelled, scoring.direction(key, labelled[0][1]))
    figures.save(figure, file)
    return figure


def _intervals(labelled: _Labelled, quantity: str) -> "Figure":
    labels = [figures.wrapped(label, 36) for label, _ in labelled]
    lines = [label.splitlines() or [""] for label in labels]
    width = 4.2 + 0.08 * max(len(line) for each in lines for line in each)
    figure = figures.new_figure(width, 0.9 + len(labels) * (0.18 + 0.17 * max(map(len, lines))))
    axes = figure.add_subplot()
    for number, (_, scores) in enumerate(labelled):
        row = aggregates.estimate(scores, "iqm", with_interval=True)
        colour = figures.style(number)["color"]
        axes.fill_between(
            [row["low"], row["high"]], number - 0.3, number + 0.3, color=colour, alpha=0.7, lw=0
        )
        axes.plot([row["iqm"]] * 2, [number - 0.3, number + 0.3], color="black", linewidth=1.4)
    axes.set_yticks(range(len(labels)), labels, **figures.LITERAL)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_title("Interquartile mean and 95% interval", fontsize=10)
    figures.finish_axes(axes, quantity, "", _notes(labelled))
    axes.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return figure


def _profiles(labelled: _Labelled, quantity: str) -> "Figure":
    figure = figures.new_figure(5.0, 3.0)
    axes = figure.add_subplot()
    whole = {number: scores for number, (_, scores) in enumerate(labelled) if scores.is_whole}
    everyone = [run.score for scores in whole.values() for run in scores.runs]
    for number, scores in whole.items():
        margin = 0.03 * (np.ptp(everyone) or 1)
        own = np.unique(np.concatenate(scores.strata))
        own = own[np.unique(np.linspace(0, len(own) - 1, _MOST_THRESHOLDS).round().astype(int))]
        thresholds = np.array([min(everyone) - margin, *own, max(everyone) + margin])
        share, low, high = aggregates.profile(scores, thresholds)
        style = figures.style(number)
        step: Literal["pre", "post"] = "pre" if scores.lower_is_better else "post"
        axes.plot(thresholds, share, drawstyle=f"steps-{step}", **style)
        axes.fill_between(thresholds, low, high, step=step, color=style["color"], alpha=0.2, lw=0)
    axes.set_ylim(-0.02, 1.02)
    axes.margins(x=0)
    figures.finish_axes(axes, quantity, "share of runs that score better", _notes(labelled))
    _add_legend(figure, labelled, "with 95% intervals")
    return figure


def _curves(key: str, labelled: _Labelled, quantity: str) -> "Figure":
    figure = figures.new_figure(5.0, 3.0)
    axes = figure.add_subplot()
    notes = []
    for number, (label, scores) in enumerate(labelled):
        if not all(scores.tasks):
            found = ["not drawn, since it has no run of some task"]
        elif empty := [each.run for each in scores.runs if not each.curve[0].size]:
            found = [f"not drawn, since there is no finite value in {listed(empty)}"]
        else:
            curves = [[each.curve for each in runs] for runs in scores.tasks]
            band = bootstrap.across_tasks(curves, scores.interval)
            figures.draw_band(axes, band, figures.style(number))
            found = notes_on_span(key, [(each.run, each.curve) for each in scores.runs], "runs")
            if nonfinite := [each.run for each in scores.runs if each.has_nonfinite]:
                found.append(f"non-finite values in {listed(nonfinite)}")
        notes += [f"{label}: {note}" for note in found]
    figures.label_steps(axes, is_whole=True)
    figures.finish_axes(axes, "step", quantity, notes)
    _add_legend(figure, labelled, "interquartile mean and 95% interval")
    return figure


def _add_legend(figure: "Figure", labelled: _Labelled, caption: str) -> None:
    labels = [f"{label} ({len(scores.runs)} runs)" for label, scores in labelled]
    figures.add_legend(figure, labels, [caption])


def _notes(labelled: _Labelled) -> list[str]:
    notes = []
    for label, scores in labelled:
        found = ["no score"] * (not scores.is_whole)
        if missing := sum(not runs for runs in scores.tasks):
            found.append(f"no run of {missing} task(s)")
        if incomplete := [each.run for each in scores.runs if each.is_incomplete]:
            found.append(f"{listed(incomplete)} stopped early")
        if nonfinite := [each.run for each in scores.runs if each.has_nonfinite]:
            found.append(f"non-finite values in {listed(nonfinite)}")
        if found:
            notes.append(f"{label}: {'; '.join(found)}")
    return notes
