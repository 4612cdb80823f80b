"""Tells what went wrong in runs, by giving their logs to the rules of `results.diagnosis`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxmetrics.analysis.load.frames import require_pandas
from jaxmetrics.analysis.load.loading import Runs, load_runs
from jaxmetrics.results.diagnosis.rules import Finding
from jaxmetrics.results.text import encodable

if TYPE_CHECKING:
    from pandas import DataFrame


def diagnose(runs: Runs, *, step: str | Sequence[str] = "step") -> "DataFrame":
    """Tells where and when runs went wrong, even while they are being written. Needs pandas."""
    pandas = require_pandas()
    rows = [
        (encodable(run.name), *each._replace(key=encodable(each.key), text=encodable(each.text)))
        for run in load_runs(runs, step=step)
        for each in run.findings
    ]
    frame = pandas.DataFrame(rows, columns=["run", *Finding._fields])
    frame = frame.astype({"step": "int64", "layer": "Int64"})
    return frame.sort_values("step", kind="stable", ignore_index=True)
