"""Assembles the page."""

import base64
import colorsys
import itertools
import json
import string
import time
from collections.abc import Iterable
from importlib import resources
from pathlib import PurePath
from typing import Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.analysis.load.loading import Runs, load_runs
from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.output import Out, output_file
from jaxmetrics.analysis.page import markup
from jaxmetrics.analysis.plot.layout import COLOURS, GroupCurves, Layout, lay_out
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.analysis.status.progress import ranked, summary
from jaxmetrics.analysis.status.watching import status_of_loaded
from jaxmetrics.core.keys import Key, as_key
from jaxmetrics.results.text import printable

# A point takes 21 bytes, and plotly nearly 5 MB. So this many points keep the page under 15 MB.
_POINTS = 420_000
_GOLDEN_TURN = 0.382  # of the colour wheel, so that no number of such turns comes back to a hue


def to_html(
    runs: Runs,
    *,
    keys: Iterable[Key] | None = None,
    out: Out = None,
    by: str | Iterable[str] | None = None,
    task: str | None = None,
    x: Key = "step",
    smooth: float = 0,
    log: str = "",
) -> str:
    """Makes one page with the runs' status and curves, which needs no network. Needs plotly.

    The page has the table of `read_status`, with the config entries in which the runs differ. Runs
    with a problem come first. Under the table are the panels of `plot_runs`, in which a reader can
    zoom, see values on hover, and hide groups. Long curves are thinned to keep the page small, in a
    way that keeps their spikes. A run that cannot be read gives a warning and is listed in the
    table, and the others are still drawn.

    Args:
        runs: A folder, a list of them, a dict of them by label, or the frame from `read_runs`. A
            frame does not hold how its runs ended, so its page has no column of states.
        keys: The keys to draw, each with all that is nested under it. By default, they are chosen
            as in `plot_runs`.
        out: A file to save the page to.
        by: The config entry or entries that tell the curves apart. By default, runs are pooled if
            their names and their own configs differ only in the seed.
        task: A config entry. Each of its values gets panels of its own.
        x: `"step"`, `"time"` for the seconds since each run's first record, or another key.
        smooth: The weight of the past in a moving average of each seed's points, below 1.
        log: The axes to make logarithmic: `"x"`, `"y"` or `"xy"`.

    Returns:
        The page's HTML.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/shared")]) as reporter:
        ...     for step in range(1, 100):
        ...         reporter.write({"loss": 1 / step}, step)
        >>> page = jm.to_html("runs/shared", log="y", out="runs.html")
        >>> "1 run: 1 finished" in page
        True
    """
    plotly = require("plotly.offline", install="plotly", purpose="An HTML page")
    view, file = View(as_key(x), smooth, log), output_file(out)
    loaded = load_runs(runs, keep_unreadable=True)
    layout = lay_out(load_runs(loaded), view, keys=keys, by=by, task=task, budget=_POINTS)
    rows = ranked(status_of_loaded(loaded), markup.table_keys(layout))
    colours = [_colour(number) for number in range(len(layout.groups))]
    numbers = {id(row.run): number for number, row in enumerate(rows)}
    page = string.Template(_asset("page.html")).substitute(
        title=markup.text(_title(loaded)),
        summary=markup.text(summary(rows)),
        date=time.strftime("%d %B %Y, %H:%M UTC", time.gmtime()).lstrip("0"),
        table=markup.table(rows, layout, colours),
        legend=markup.legend(layout, colours),
        caption=markup.caption(layout),
        notes=markup.shared_notes(layout),
        tasks=len({panel.task for panel in layout.panels}),
        panels=markup.panels(layout),
        footnotes=markup.footnotes(layout),
        data=_data(layout, colours, numbers),
        style=_asset("page.css"),
        plotly=plotly.get_plotlyjs(),
        script=_asset("page.js"),
    )
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    return page


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _title(runs: list[LoadedRun]) -> str:
    """The name of the folder that holds all the runs. Its path is nothing that a reader needs."""
    paths = [PurePath(str(run.source.files[0].parent)).parts for run in runs if run.source]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ["Training runs", *(names[0] for names in shared)][-1]


def _colour(number: int) -> str:
    """The pictures' colours, and then new ones, where a picture would go on with dashes."""
    if number < len(COLOURS):
        return COLOURS[number]
    hue, lightness = (0.75 + (number - len(COLOURS)) * _GOLDEN_TURN) % 1, (0.32, 0.5)[number % 2]
    return "#" + bytes(round(255 * x) for x in colorsys.hls_to_rgb(hue, lightness, 0.65)).hex()


def _data(layout: Layout, colours: list[str], numbers: dict[int, int]) -> str:
    """What `page.js` draws, as JSON. `numbers` has each run's row in the table, by its `id`."""

    def of_group(curves: GroupCurves) -> dict[str, Any]:
        return {
            "group": curves.group,
            "band": curves.band and list(map(_packed, curves.band)),
            "opacity": curves.seed_opacity,
            "seeds": [[numbers[id(run)], _packed(x), _packed(y)] for run, (x, y) in curves.seeds],
        }

    groups = zip(layout.groups, colours, strict=True)
    data = {
        "log": layout.view.log,
        "groups": [{"label": printable(group.label), "colour": colour} for group, colour in groups],
        "panels": [list(map(of_group, panel.curves)) for panel in layout.panels],
    }
    return json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")  # no text ends its tag


def _packed(values: np.ndarray) -> str:
    """Numbers as base64, which is shorter than their digits, and can hold NaN and infinities."""
    return base64.b64encode(values.astype("<f8").tobytes()).decode()
