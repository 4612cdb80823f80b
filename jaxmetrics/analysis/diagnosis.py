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
    """Tells where and when runs went wrong, even while they are being written. Needs pandas.

    It reads the sizes of layers that `Magnitude`, `Summary` and `watch` give, the training loss,
    and the total gradient norm, which it knows by their names. In a run with keys such as `return`
    or `value_loss`, whose target moves, it leaves out losses, gradients and the last layer.

    Args:
        runs: A folder, a list of them, or a dict of them by label, as for `read_runs`, or the
            frame from `read_runs`.
        step: The column that holds the steps in other tools' logs, as for `read_runs`.

    Returns:
        A frame with a row for each finding, earliest first. It is empty if all runs are healthy.

        - `run`: the run's name.
        - `step`: the first report at which the log showed it.
        - `key`: the key that shows it best. That of unrolled layers has `*` for their number.
        - `layer`: the layer's number, or missing.
        - `kind`: `grows` or `shrinks`, for a layer that leaves both its own past and the other
          layers. `spike` or `diverges`, for a loss or total norm that rises, and comes back or
          stays up. `nonfinite`, for the run's first NaN or infinity.
        - `text`: all that as a sentence.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/diagnose")]) as reporter:
        ...     for step in range(100):
        ...         reporter.write({"loss": 3.0 if step < 50 else 47.0}, step)
        >>> jm.diagnose("runs/diagnose").text.tolist()
        ['loss rose from about 3 to 47 by step 57, and stayed up']
    """
    pandas = require_pandas()
    rows = [
        (encodable(run.name), *each._replace(key=encodable(each.key), text=encodable(each.text)))
        for run in load_runs(runs, step=step)
        for each in run.findings
    ]
    frame = pandas.DataFrame(rows, columns=["run", *Finding._fields])
    frame = frame.astype({"step": "int64", "layer": "Int64"})
    return frame.sort_values("step", kind="stable", ignore_index=True)
