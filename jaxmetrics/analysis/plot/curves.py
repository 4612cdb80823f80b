"""Draws the panels of learning curves with matplotlib."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxmetrics.analysis.compare.bootstrap import Interval
from jaxmetrics.analysis.load.loading import Runs, load_runs
from jaxmetrics.analysis.plot import figures
from jaxmetrics.analysis.plot.figures import Out, output_file
from jaxmetrics.analysis.plot.grids import Grid
from jaxmetrics.analysis.plot.layout import GroupCurves, Layout, lay_out
from jaxmetrics.analysis.plot.notes import name_of
from jaxmetrics.analysis.plot.view import Steps, View
from jaxmetrics.core.keys import Key, as_key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_PANEL_INCHES = (3.8, 2.8)
_LEAST_WIDTH = 5.0


def plot_runs(
    runs: Runs,
    *,
    keys: Iterable[Key] | None = None,
    out: Out = None,
    by: str | Iterable[str] | None = None,
    task: str | None = None,
    x: Key = "step",
    smooth: float = 0,
    log: str = "",
    steps: Steps = (None, None),
    interval: Interval = "calibrated",
) -> "Figure":
    """Draws a panel for each key, with a curve for each experiment. Needs matplotlib.

    Several seeds are drawn as their interquartile mean, with a 95% interval. A vector, or keys that
    differ only in a layer's number, get one panel that shows one run's layers in colour. For the
    final scores, see `compare` and `plot_comparison`. For the same panels in a browser, see
    `to_html`.

    Args:
        runs: A folder, a list of them, a dict of them by label, or the frame from `read_runs`. In
            a dict, a list of folders holds the seeds of one experiment.
        keys: The keys to draw, each with all that is nested under it. `*` stands for any text in
            one part of a key, and `**` for any parts. By default there are at most 24 panels: the
            return and the loss, the keys that `diagnose` names, the layers, and then the rest.
            Counters, constant keys and the copies that `against=` makes are then left out.
        out: A file to save the picture to. Its suffix sets the format.
        by: The config entry or entries that tell the curves apart, as in `compare`. By default,
            runs are pooled if their names and their own configs differ only in the seed.
        task: A config entry. Each of its values gets panels of its own.
        x: `"step"`, `"time"` for the seconds since each run's first record, or another key, which
            is interpolated where it was logged at other steps.
        smooth: The weight of the past in a moving average of each seed's points, below 1.
        log: The axes to make logarithmic: `"x"`, `"y"` or `"xy"`.
        steps: The first and the last step to draw. Either may be None.
        interval: The kind of the bands, as in `compare`.

    Returns:
        The matplotlib figure.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/plotted")]) as reporter:
        ...     for step in range(1, 100):
        ...         reporter.write({"loss": 1 / step}, step)
        >>> figure = jm.plot_runs("runs/plotted", smooth=0.5, log="y", out="loss.pdf")
        >>> figure.axes[0].get_title()
        'loss'
    """
    figures.require_matplotlib()
    view, file = View(as_key(x), smooth, log, steps, interval), output_file(out)
    layout = lay_out(load_runs(runs), view, keys=keys, by=by, task=task)
    if not layout.panels:
        raise ValueError("There is nothing to plot: no key with numbers was logged or chosen.")
    figure = _draw(layout)
    figures.save(figure, file)
    return figure


def _draw(layout: Layout) -> "Figure":
    count, tasks = len(layout.panels), len({panel.task for panel in layout.panels})
    columns = count if count <= 3 else min(5, math.ceil(math.sqrt(count)))
    columns = tasks if count > tasks and 1 < tasks <= 5 else columns  # then each key has a row
    rows = math.ceil(count / columns)
    width, height = _PANEL_INCHES
    figure = figures.new_figure(max(_LEAST_WIDTH, columns * width), rows * height)
    has_several_runs = sum(len(group.runs) for group in layout.groups) > 1
    for number, panel in enumerate(layout.panels):
        axes = figure.add_subplot(rows, columns, number + 1)
        key = panel.quantity.name
        title = figures.wrapped(panel.task or key, 36)
        y_label = key if panel.task and (number % columns == 0 or number % tasks == 0) else ""
        for curves in panel.curves:
            _draw_group(axes, curves, layout.view)
        for grid in panel.grids:
            _draw_grid(axes, grid, layout.view)
            y_label = y_label or "layer"
            title += f"\n{figures.wrapped(f'in {name_of(grid.run)}', 36)}" * has_several_runs
        _scale_x(axes, layout.view)
        if not panel.grids:
            _scale_y(axes, layout.view)
        axes.set_title(title, fontsize=11, **figures.LITERAL)
        figures.finish_axes(axes, panel.x_label, y_label, panel.notes)
    figure.align_ylabels()
    labels = [group.label + group.seeds for group in layout.groups]
    figures.add_legend(figure, labels, [layout.caption, layout.left_out])
    return figure


def _draw_grid(axes: "Axes", grid: Grid, view: View) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.ticker import MaxNLocator

    low, high, is_log = grid.scale
    mesh = axes.pcolormesh(
        grid.edges(view),
        np.arange(len(grid.rows) + 1) - 0.5,
        grid.values.clip(low, high),
        norm=(LogNorm if is_log else Normalize)(low, high),
        cmap=colormaps["RdBu_r" if low < 0 else "viridis"].with_extremes(bad="lightgrey"),
        rasterized=True,  # or a PDF gets a shape for each cell
    )
    bar = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.ax.tick_params(labelsize=8)
    ticks = MaxNLocator(6, integer=True, steps=[1, 2, 4, 10]).tick_values(0, len(grid.rows) - 1)
    rows = [int(row) for row in ticks if 0 <= row < len(grid.rows)]
    axes.set_yticks(rows, [grid.rows[row] for row in rows])
    axes.set_axisbelow(True)


def _draw_group(axes: "Axes", curves: GroupCurves, view: View) -> None:
    style = figures.style(curves.group)
    colour, seeds = style["color"], [seed.curve for seed in curves.seeds]
    if curves.band is None:
        axes.plot(*seeds[0], marker=figures.marker(seeds[0][0]), **style)
    else:
        band, limits = curves.band, axes.dataLim.frozen()
        if "y" in view.log:
            band = band._replace(low=band.low.clip(min=np.finfo(np.float32).tiny))
        figures.draw_band(axes, band, style)
        axes.dataLim = limits  # the axis fits the seeds, since the band of two or three is wide
        # The seeds themselves show what the band hides: an outlier, or a run that went on longer.
        faint = {"color": colour, "alpha": curves.seed_opacity, "linewidth": 0.5}
        for steps, values in seeds:
            axes.plot(steps, values, marker="." if len(steps) == 1 else "", **faint)
    for steps, values in (seed.beyond for seed in curves.seeds):
        for at, edge, marker in ((steps[values > 0], 1, "^"), (steps[values < 0], 0, "v")):
            if at.size:
                edges, place = np.full(len(at), edge), axes.get_xaxis_transform()
                axes.plot(at, edges, marker, color=colour, transform=place, clip_on=False)


def _scale_x(axes: "Axes", view: View) -> None:
    if "x" in view.log:
        axes.set_xscale("log", nonpositive="mask")
        _label_plainly(axes.xaxis)
    else:
        figures.label_steps(axes, is_whole=view.x == "step")


def _scale_y(axes: "Axes", view: View) -> None:
    if "y" in view.log:
        axes.set_yscale("log", nonpositive="mask")
        _label_plainly(axes.yaxis)
    else:  # or 0.99995 is labelled 5, under the heading "1e-5+9.999e-1"
        axes.ticklabel_format(axis="y", useOffset=False)


def _label_plainly(axis: "Axis") -> None:
    """Over a decade or two, a log axis reads better as 0.2, 0.5, 1 than in powers of ten."""
    from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, NullLocator

    low, high = axis.get_view_interval()
    if low >= 1e-4 and high <= min(1e6, 200 * low):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
        if high < 10 * low:  # from 2.1 to 4.9, say, none of those would be in view
            axis.set_major_locator(AutoLocator())
            axis.set_minor_locator(NullLocator())
