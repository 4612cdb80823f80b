"""Writes the parts of the page that are plain HTML. All users' text goes through `text`."""

import html
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxmetrics.analysis.load.groups import differing_entries
from jaxmetrics.analysis.load.run import in_number_order
from jaxmetrics.analysis.plot.layout import Layout, Panel
from jaxmetrics.analysis.status import cells
from jaxmetrics.analysis.status.progress import WORRYING, Status
from jaxmetrics.core.keys import NONFINITE, is_under
from jaxmetrics.results.text import printable

_KEYS_IN_TABLE = 3

_Column = tuple[str, list[str]]  # the heading's cell, and that of each row


def text(value: object) -> str:
    """Any value as HTML that shows it literally."""
    return html.escape(printable(str(value)))


def table(rows: Sequence[Status], layout: Layout, colours: Sequence[str]) -> str:
    """The status table. A problem goes under its run's name, and an empty column is left out."""
    group_of = {id(run): at for at, group in enumerate(layout.groups) for run in group.runs}
    groups = [group_of.get(id(row.run)) for row in rows]
    ranks = {
        name: at
        for at, name in enumerate(sorted((row.run.name for row in rows), key=in_number_order))
    }
    names = [
        f'<th scope="row" data-number="{ranks[row.run.name]}">'
        f"{_swatch(None if group is None else colours[group])}"
        f'<button aria-pressed="false">{_breakable(row.run.name)}</button>'
        f"{row.problem and f'<p>{text(row.problem)}</p>'}</th>"
        for row, group in zip(rows, groups, strict=True)
    ]
    columns: list[_Column] = [(_heading("run"), names)]
    if any(row.state != "unknown" for row in rows):
        states = [f'<td><span class="state {row.state}">{row.state}</span></td>' for row in rows]
        columns.append((_heading("state"), states))
    columns += _number_columns(rows, layout)
    for entry in differing_entries([row.run for row in rows if not row.run.error]):
        values = [row.run.config.get(entry, cells.MISSING) for row in rows]
        columns.append(_column(entry, values, list(map(str, values)), "config"))

    body = "\n".join(
        f'<tr data-run="{number}" data-group="{"" if group is None else group}"'
        f' class="{"troubled" * bool(row.problem or row.state in WORRYING)}">'
        f"{''.join(column[number] for _, column in columns)}</tr>"
        for number, (row, group) in enumerate(zip(rows, groups, strict=True))
    )
    return f"<thead><tr>{''.join(x for x, _ in columns)}</tr></thead>\n<tbody>{body}</tbody>"


def table_keys(layout: Layout) -> list[str]:
    """The keys whose newest values the table shows, which are those of the first few panels."""
    logged = {key for group in layout.groups for run in group.runs for key in run.log.curves}
    drawn = dict.fromkeys(panel.key for panel in layout.panels)
    return [key for key in drawn if key in logged and not is_under(key, NONFINITE)][:_KEYS_IN_TABLE]


def legend(layout: Layout, colours: Sequence[str]) -> str:
    """A button for each group, which hides or shows it."""
    return "\n".join(
        f'<button data-group="{number}" aria-pressed="true">{_swatch(colour)}'
        f"{text(group.label)}<span>{text(group.seeds)}</span></button>"
        for number, (group, colour) in enumerate(zip(layout.groups, colours, strict=True))
    )


def caption(layout: Layout) -> str:
    """What the lines are, as a sentence."""
    has_bands = any(curves.band for panel in layout.panels for curves in panel.curves)
    parts = [layout.caption.capitalize(), "Thin lines are single seeds" * has_bands]
    return text(" ".join(f"{part}." for part in parts if part))


def shared_notes(layout: Layout) -> str:
    """The notes that hold for every panel, such as a run that has died. They are shown once."""
    return _list(_shared_notes(layout))


def panels(layout: Layout) -> str:
    """A frame for each panel, with its title and notes, and an empty place for its curves."""
    shared = _shared_notes(layout)
    return "\n".join(_panel(panel, shared) for panel in layout.panels)


def footnotes(layout: Layout) -> str:
    """What the page does not show."""
    thinned = (
        "Long curves are thinned to the lowest and the highest point of each short stretch, so "
        "their spikes remain."
    )
    notes = filter(None, [layout.left_out, thinned * layout.is_thinned])
    return "".join(f"<p>{text(note)}</p>" for note in notes)


def _shared_notes(layout: Layout) -> list[str]:
    first, *others = layout.panels
    return [note for note in first.notes if others and all(note in each.notes for each in others)]


def _list(notes: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{text(note)}</li>' for note in notes)}</ul>" if notes else ""


def _panel(panel: Panel, shared_notes: Sequence[str]) -> str:
    task = f" <span>{text(panel.task)}</span>" if panel.task else ""
    notes = _list([note for note in panel.notes if note not in shared_notes])
    return (
        f'<figure><figcaption>{text(panel.key)}{task}</figcaption><div class="plot"></div>'
        f'<p class="axis">{text(panel.x_label)}</p>{notes}</figure>'
    )


def _number_columns(rows: Sequence[Status], layout: Layout) -> list[_Column]:
    def of_field(heading: str, field: str, shown: Callable[[Status], str]) -> _Column:
        values = list(map(operator.attrgetter(field), rows))
        return _column(heading, values, list(map(shown, rows)))

    columns = [
        _column(key, [row.values.get(key) for row in rows], [cells.value(row, key) for row in rows])
        for key in table_keys(layout)
    ]
    columns.append(of_field("step", "step", cells.step))
    if any(math.isfinite(row.steps_per_second) for row in rows):
        columns.append(of_field("steps/s", "steps_per_second", cells.speed))
    if any(row.state in ("open", "stalled") for row in rows):
        columns.append(of_field("silent", "silent_seconds", cells.silence))
    return columns


def _column(heading: str, values: Sequence[Any], shown: Sequence[str], kind: str = "") -> _Column:
    """A column whose numbers sort by their full values, and not by the digits that are shown."""

    def order(value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
            return ""
        return f' data-number="{str(value).replace("inf", "Infinity")}"'

    pairs = zip(values, shown, strict=True)
    body = [f'<td class="value {kind}"{order(value)}>{text(cell)}</td>' for value, cell in pairs]
    return _heading(heading, f"value {kind}"), body


def _heading(name: str, kind: str = "") -> str:
    return f'<th scope="col" class="{kind}"><button>{text(name)}</button></th>'


def _breakable(name: str) -> str:
    """A run's name, which a narrow screen may wrap between its config entries."""
    return text(name).replace(",", ",<wbr>")


def _swatch(colour: str | None) -> str:
    return f'<i style="--colour: {colour or "transparent"}"></i>'
