"""The CSV writer: a row for each record, for spreadsheets and data frames."""

from jaxmetrics.runs.formats import csv
from jaxmetrics.writers.folder_writer import FolderWriter


class Csv(FolderWriter):
    """Appends one row for each record to `metrics.csv`, which gains columns as new keys appear.

    A value that no spreadsheet's cell can hold goes to a file in `metrics.arrays`, which its cell
    names. The arguments are those of `Jsonl`.

    Example:
        >>> with jm.Reporter([jm.writers.Csv("runs/csv")]) as reporter:
        ...     reporter.write({"loss": 0.5}, 10)
        >>> open("runs/csv/metrics.csv").readline()
        'step,time,origin_step,version,loss\\n'
    """

    _format = csv
    _append = staticmethod(csv.append)
