"""The console writer."""

import collections
import dataclasses
import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TextIO

import numpy as np

from jaxmetrics.core.keys import DROPPED, FIRST_NONFINITE, NONFINITE, Key, as_key
from jaxmetrics.core.patterns import selects
from jaxmetrics.results.diagnosis.run import Diagnosis
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Record, RunId, run_id
from jaxmetrics.results.text import place, printable
from jaxmetrics.runs.folders import run_name
from jaxmetrics.writers.render.charts import with_classes_pooled
from jaxmetrics.writers.render.text import cells_of

if TYPE_CHECKING:
    from jaxmetrics.writers.render.live_table import LiveTable

_WARNINGS = {
    NONFINITE: "warning: skipped non-finite or out-of-range values",
    DROPPED: "warning: a full window dropped values",
}
_PLACE_WARNING = "warning: the first non-finite value came from"
_MOST_KEYS_IN_WARNING = 8
_MOST_FINDINGS_ABOVE_TABLE = 4

_Skips = collections.Counter[tuple[str, str]]  # by the warning's name and the key


@dataclasses.dataclass
class _Pending:
    """What has yet to be printed of a run."""

    name: str
    step: int = 0
    printed_at: float = -math.inf
    cells: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)  # text and step
    skips: _Skips = dataclasses.field(default_factory=_Skips)
    first_steps: dict[str, int] = dataclasses.field(default_factory=dict)  # of non-finite values
    place: tuple[int, str] | None = None  # the step and the text of the earliest that is unprinted
    has_printed_a_place: bool = False
    diagnosis: Diagnosis = dataclasses.field(default_factory=Diagnosis)
    findings: list[str] = dataclasses.field(default_factory=list)


class Console:
    """Shows results: on a terminal as a table that updates in place, elsewhere as plain lines.

    A quantity with a value for each of many layers is shown as its smallest, median and largest,
    with the layers of the extremes. Numbers are rounded, so keep a `Jsonl` log beside it.

    It warns of what `diagnose` finds, as it happens. It also warns of values that were dropped by
    a full window or skipped as non-finite, with the first step at which each key had any, and with
    the place that `collect(locate=True)` found. The warnings cover all keys.

    Args:
        total: The last step. It adds a progress bar, or to plain lines a percentage.
        keys: The keys or patterns to show, each with all that is nested under it. By default all,
            except that the many keys of `instrument` and `watch` are cut down to a few.
        file: The stream to write to. By default standard output.
        min_seconds: The least time between a run's plain lines. Of the records in between, each
            key's newest value is shown with the next line, or by `flush` or `close`. A finding,
            and a key's first non-finite values, are told at once.
        diagnose: Whether to warn of layers and losses that go wrong.

    Example:
        >>> with jm.Reporter([jm.writers.Console(total=100, min_seconds=60)]) as reporter:
        ...     for step in range(1, 101):
        ...         reporter.write({"loss": 1 / step}, step)
        step 1 (1%)  loss=1
        step 100 (100%)  loss=0.01
    """

    def __init__(
        self,
        *,
        total: int | None = None,
        keys: Iterable[Key] | None = None,
        file: TextIO | None = None,
        min_seconds: float = 0,
        diagnose: bool = True,
    ) -> None:
        if total is not None and not (isinstance(total, numbers.Real) and 1 <= total < math.inf):
            raise ValueError(f"total must be the last step, at least 1, but got {total!r}.")
        if not (isinstance(min_seconds, float | numbers.Real) and min_seconds >= 0):
            raise ValueError(f"min_seconds must be 0 or more, but got {min_seconds!r}.")
        self._total = None if total is None else int(total)
        keys = [keys] if isinstance(keys, str) else keys
        self._keys = None if keys is None else [as_key(key) for key in keys]
        self._file = file
        self._min_seconds = min_seconds
        self._diagnose = diagnose
        self._is_chosen: dict[str, bool] = {}
        self._findings: dict[str, str] = {}  # those above the live table
        self._finding_count = 0
        self._table: LiveTable | None = None
        self._runs: dict[RunId, _Pending] = {}
        self._all_skips = _Skips()
        self._firsts: dict[str, tuple[int, str]] = {}  # of non-finite values: step and run
        self._first_place: tuple[int, str, str] | None = None  # step, run and text

    def write(self, record: Record) -> None:
        """Shows the record, unless it only repeats another on the scale of `against=`."""
        if record.origin_step is not None:
            return
        if (known_as := run_id(record.run, record.run_config)) not in self._runs:
            self._runs[known_as] = _Pending(run_name(known_as))
        run, (results, skips) = self._runs[known_as], _split(record)
        cells = cells_of(self._chosen(results), in_full=self._keys is not None)
        if self._diagnose:
            run.findings += [each.text for each in run.diagnosis.add_report(record.step, results)]
        self._all_skips += skips
        warned_keys = len(run.first_steps)
        for name, key in skips:
            if name == NONFINITE:
                run.first_steps[key] = min(run.first_steps.get(key, record.step), record.step)
                here = record.step, run.name
                self._firsts[key] = min(self._firsts.get(key, here), here)
        if first := record.results.get(FIRST_NONFINITE):
            run.place = run.place or (record.step, f"{_PLACE_WARNING} {place(first)}")
            found = record.step, run.name, place(first)
            self._first_place = min(self._first_place or found, found)
        if table := self._table or self._start_table():
            self._move_findings_above_table(run)
            run.place = None
            table.show(record, cells, self._alerts())
            return
        run.step = record.step
        run.skips += skips
        for key, text in cells.items():
            run.cells.pop(key, None)  # so that keys stay in the order of the newest record
            run.cells[key] = text, record.step
        is_due = abs(record.time - run.printed_at) >= self._min_seconds
        is_news = len(run.first_steps) > warned_keys or (run.place and not run.has_printed_a_place)
        if is_due or is_news or run.findings:
            run.printed_at = record.time
            self._print(run)

    def flush(self) -> None:
        """Prints what `min_seconds` has held back."""
        for run in self._runs.values():
            self._print(run)

    def close(self) -> None:
        """Leaves the last results on the screen."""
        self.flush()
        table, self._table = self._table, None
        if table is not None:
            table.close()

    def _chosen(self, results: dict[str, Result]) -> dict[str, Result]:
        if self._keys is None:
            return results
        for key in results.keys() - self._is_chosen.keys():
            self._is_chosen[key] = any(selects(key, pattern) for pattern in self._keys)
        return {key: result for key, result in results.items() if self._is_chosen[key]}

    def _move_findings_above_table(self, run: _Pending) -> None:
        """The first few stay, as they are nearest to the cause. The rest share one line."""
        for text in run.findings:
            self._finding_count += 1
            line = min(self._finding_count, _MOST_FINDINGS_ABOVE_TABLE)
            label = "warning" if line == self._finding_count else f"warning {self._finding_count}"
            self._findings[str(line)] = printable(": ".join(filter(None, [label, run.name, text])))
        run.findings = []

    def _alerts(self) -> dict[str, str]:
        """The warnings above the live table, which cover the whole job."""
        alerts = self._findings | _warnings(self._all_skips, self._firsts, " so far")
        if self._first_place:
            step, run, text = self._first_place
            where = f"by step {step:,}" + (f" of {run}" if run else "")
            alerts[FIRST_NONFINITE] = printable(f"{_PLACE_WARNING} {text}, {where}")
        return alerts

    def _start_table(self) -> "LiveTable | None":
        if (file := self._file or sys.stdout).isatty():
            from jaxmetrics.writers.render.live_table import LiveTable

            table = LiveTable(file, self._total)
            self._table = table if table.can_redraw else None
        return self._table

    def _print(self, run: _Pending) -> None:
        by_step = collections.defaultdict(list)
        for key, (text, step) in run.cells.items():
            by_step[step].append(f"{key}={text}")
        firsts = {key: (step, "") for key, step in run.first_steps.items()}
        lines = [(step, "  ".join(texts)) for step, texts in by_step.items()]
        lines += [(run.step, f"warning: {text}") for text in run.findings]
        lines += [(run.step, text) for text in _warnings(run.skips, firsts, "").values()]
        if run.place:
            lines.append(run.place)
            run.has_printed_a_place = True
        run.cells, run.skips, run.place, run.findings = {}, _Skips(), None, []
        if not lines:
            return
        file = self._file or sys.stdout
        text = "".join(f"{self._line(run, step, text)}\n" for step, text in lines)
        # A log that is not UTF-8 should get an escaped key, not an exception.
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()

    def _line(self, run: _Pending, step: int, text: str) -> str:
        share = "" if self._total is None else f" ({100 * step // self._total}%)"
        words = filter(None, [run.name, f"step {step:,}{share}", text])
        return printable("  ".join(words))


def _split(record: Record) -> tuple[dict[str, Result], _Skips]:
    """A record's results, apart from those that are warnings, and its counts of skipped values."""
    results, skips = {}, _Skips()
    for key, result in with_classes_pooled(record):
        head, _, rest = key.partition("/")
        if head in _WARNINGS and rest and isinstance(result.value, int | float | np.ndarray):
            skips[head, rest] += int(np.nansum(result.value))
        elif head != FIRST_NONFINITE:
            results[key] = result
    return results, +skips


def _warnings(skips: _Skips, firsts: Mapping[str, tuple[int, str]], when: str) -> dict[str, str]:
    def described(key: str, count: int, name: str) -> str:
        if name != NONFINITE:
            return f"{key} ({count:,})"
        step, run = firsts[key]
        return f"{key} ({count:,}) first at step {step:,}" + (f" of {run}" if run else "")

    warnings = {}
    for name, warning in _WARNINGS.items():
        counts = [(key, count) for (of, key), count in skips.most_common() if of == name]
        if name == NONFINITE:  # the key that broke first is the likeliest cause
            counts.sort(key=lambda item: firsts[item[0]][0])
        listed = [described(key, count, name) for key, count in counts[:_MOST_KEYS_IN_WARNING]]
        if more := len(counts) - len(listed):
            listed.append(f"{more} more key{'s' * (more > 1)}")
        if listed:
            warnings[name] = printable(f"{warning}{when}: {', '.join(listed)}")
    return warnings
