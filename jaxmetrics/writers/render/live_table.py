"""The table and progress bar that a terminal shows. Imported only when there is one."""

import sys
import threading
from typing import NamedTuple, TextIO

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jaxmetrics.results.layers import in_number_order
from jaxmetrics.results.record import Record, RunId, run_id
from jaxmetrics.results.text import printable
from jaxmetrics.runs.folders import run_name
from jaxmetrics.writers.render.text import duration

_CELL_MARGIN = 3
_LINES_BESIDE_ROWS = 6  # heading, rule, note, bar, and room for the cursor


class _Column(NamedTuple):
    first: tuple[int, float]  # step and time, from which the time left is judged
    furthest: tuple[int, float]
    cells: dict[str, tuple[str, int]]  # each key's newest text, and its step


class LiveTable:
    """The newest value of each key in each run, redrawn in place."""

    def __init__(self, file: TextIO, total: int | None) -> None:
        self._total = total
        self._runs: dict[RunId, _Column] = {}
        self._newest: RunId = (None, ())
        self._alerts: dict[str, str] = {}
        self._is_final = False
        self._lock = threading.Lock()  # rich draws from a thread of its own
        self._console = Console(file=file, markup=False, emoji=False, highlight=False)
        # Other output to the terminal is moved above the table, but a pipe must keep its own.
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )

    @property
    def can_redraw(self) -> bool:
        """Whether the terminal can move its cursor."""
        return self._console.is_interactive

    def show(self, record: Record, cells: dict[str, str], alerts: dict[str, str]) -> None:
        """Takes in a record's cells, and warnings that replace earlier ones of the same name."""
        now, name = (record.step, record.time), run_id(record.run, record.run_config)
        with self._lock:
            run = self._runs.get(name) or _Column(now, now, {})
            run.cells.update((key, (text, record.step)) for key, text in cells.items())
            self._runs[name] = run._replace(furthest=max(run.furthest, now))
            self._newest = name
            self._alerts |= alerts
        self._live.start(refresh=True)

    def close(self) -> None:
        """Leaves the whole table on the screen and gives the cursor back."""
        self._is_final = True
        self._live.stop()

    def _render(self) -> RenderableType:
        with self._lock:
            if not self._runs:
                return Text()
            # Warnings and progress come first, so that a long table cannot push them out of view.
            alerts = [Text(alert, style="bold yellow") for alert in self._alerts.values()]
            return Group(self._progress(), *alerts, *self._table(len(alerts)))

    def _progress(self) -> RenderableType:
        run = self._runs[self._newest]
        (first_step, first_time), (step, time) = run.first, run.furthest
        if self._total is None:
            return Text(f"step {step:,}", style="bold")
        status = f"{100 * step // self._total}%"
        if first_step < step < self._total and time > first_time:
            left = (self._total - step) * (time - first_time) / (step - first_step)
            status += f"  {duration(left)} left"
        line = Table.grid(padding=(0, 2))
        line.add_row(
            Text(f"step {step:,} of {self._total:,}", style="bold"),
            ProgressBar(total=self._total, completed=step, width=24),
            Text(status),
        )
        return line

    def _table(self, lines_taken: int) -> list[RenderableType]:
        keys = sorted(
            {key for run in self._runs.values() for key in run.cells}, key=in_number_order
        )
        room = max(1, self._console.height - _LINES_BESIDE_ROWS - lines_taken)
        shown_keys = keys if self._is_final else keys[:room]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
        # Folding, since a number or a key that is cut short reads as another one.
        table.add_column("key", style="cyan", overflow="fold")
        columns = [[Text(printable(key)) for key in shown_keys]]
        width = max((cell.cell_len for cell in columns[0]), default=0)
        current = self._runs[self._newest].furthest[0]
        for name, run in self._runs.items():
            heading = Text(run_name(name) or "value")
            cells = [_cell(run, key, current) for key in shown_keys]
            width += _CELL_MARGIN + max(cell.cell_len for cell in [heading, *cells])
            if width > self._console.width and len(columns) > 1:
                break
            table.add_column(heading, justify="right", overflow="fold")
            columns.append(cells)
        for row in zip(*columns, strict=True):
            table.add_row(*row)
        hidden = {"keys": len(keys) - len(shown_keys), "runs": len(self._runs) + 1 - len(columns)}
        note = ", ".join(f"{count} more {what}" for what, count in hidden.items() if count)
        return [table, Text(f"No room for {note}.", style="dim")] if note else [table]


def _cell(run: _Column, key: str, current: int) -> Text:
    if key not in run.cells:
        return Text("-", style="dim")
    text, step = run.cells[key]
    # An old value must not pass for the current one.
    return Text(text) if step == current else Text(f"(step {step:,}) {text}", style="dim")
