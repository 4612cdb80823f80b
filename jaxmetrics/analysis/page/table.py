"""The table of runs, as plain texts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxmetrics.analysis.load.groups import differing_entries
from jaxmetrics.analysis.plot.layout import Layout
from jaxmetrics.analysis.plot.notes import has_ended
from jaxmetrics.analysis.status import cells
from jaxmetrics.analysis.status.progress import Status
from jaxmetrics.core.keys import NONFINITE, is_under

_KEYS_IN_TABLE = 3


class Cell(NamedTuple):
    """A text, the value by which it sorts, and a remark to follow it."""

    text: str
    value: object
    remark: str = ""

    @property
    def number(self) -> str:
        """The value with all its digits, as JavaScript reads it, or nothing if it is no number."""
        is_number = isinstance(self.value, int | float) and not isinstance(self.value, bool)
        return str(self.value).replace("inf", "Infinity").replace("nan", "") * is_number


class Column(NamedTuple):
    """A heading, and a cell for each run."""

    heading: str
    cells: list[Cell]
    is_config: bool = False


def table_keys(layout: Layout) -> list[str]:
    """The keys whose newest values the table shows, which are those of the first few curves."""
    logged = {key for group in layout.groups for run in group.runs for key in run.log.curves}
    drawn = dict.fromkeys(each.quantity.name for each in layout.panels if each.is_shown)
    return [key for key in drawn if key in logged and not is_under(key, NONFINITE)][:_KEYS_IN_TABLE]


def columns_of(rows: Sequence[Status], keys: Sequence[str]) -> list[Column]:
    """The columns after each run's name and state. One that would be empty is left out."""
    columns = [Column(key, [_newest(row, key) for row in rows]) for key in keys]
    columns.append(Column("step", [Cell(cells.step(row), row.step) for row in rows]))
    if any(math.isfinite(row.steps_per_second) for row in rows):
        columns.append(Column("steps/s", [Cell(cells.speed(x), x.steps_per_second) for x in rows]))
    if any(row.state in ("open", "stalled") for row in rows):
        columns.append(Column("silent", [Cell(cells.silence(x), x.silent_seconds) for x in rows]))
    for entry in differing_entries([row.run for row in rows if not row.run.error]):
        values = [row.run.config.get(entry, cells.MISSING) for row in rows]
        columns.append(Column(entry, [Cell(str(value), value) for value in values], is_config=True))
    return columns


def _newest(row: Status, key: str) -> Cell:
    text = cells.value(row, key)
    is_old = text != cells.MISSING and has_ended(row.run, key)
    remark = f"at step {row.run.log.curves[key][0][-1]:,}" if is_old else ""
    return Cell(text, row.values.get(key), remark)
