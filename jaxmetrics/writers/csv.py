"""The CSV writer: a row for each record, for spreadsheets and data frames."""

from jaxmetrics.results.record import Record
from jaxmetrics.runs.formats import csv
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.writers.folder_writer import FolderWriter


class Csv(FolderWriter):
    """Appends one row for each record to `metrics.csv`, which gains columns as new keys appear.

    It is for spreadsheets, and leaves out what no cell can hold. `Jsonl` keeps everything.

    Args:
        folder: Where the file goes, as a path or an fsspec URL. Each run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its rows past this step move to `metrics.superseded.csv`. With or
            without it, so do a key's earlier values from the step at which this job writes it.
        upload_seconds: For a URL, the longest that a record waits before its upload starts.

    Example:
        >>> with jm.Reporter([jm.writers.Csv("runs/csv")]) as reporter:
        ...     reporter.write({"loss": 0.5}, 10)
        >>> open("runs/csv/metrics.csv").readline()
        'step,time,origin_step,version,loss\\n'
    """

    _format = csv

    def _append(self, log: LogFile, record: Record) -> None:
        csv.append(log, record)
