"""The JSON Lines writer: the complete log, which `read_run` reads back."""

from jaxmetrics.runs.formats import jsonl
from jaxmetrics.writers.folder_writer import FolderWriter


class Jsonl(FolderWriter):
    """Appends one line for each record to `metrics.jsonl`, with every kind of result in full.

    In a local folder, each line reaches the operating system before `write` returns, so it
    survives `kill -9`. Large arrays go to files in `metrics.arrays`, which their lines name.
    `read_run`, `read_runs` and `plot_runs` read it back.

    Args:
        folder: Where the file goes, as a path or an fsspec URL. Each run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its records past this step move to `metrics.superseded.jsonl`. With or
            without it, so do a key's earlier values from the step at which this job writes it.
        upload_seconds: For a URL, the longest that a record waits before its upload starts.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/jsonl")]) as reporter:
        ...     reporter.write({"loss": 0.5}, 10)
        >>> jm.read_run("runs/jsonl")["loss"]
        (array([10]), array([0.5]))
    """

    _format = jsonl
    _append = staticmethod(jsonl.append)
