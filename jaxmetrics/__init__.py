"""Exact, mergeable training metrics that live inside jitted JAX steps."""

import importlib as _importlib
import typing as _typing

from jaxmetrics import _legacy, episodes, protocol  # noqa: F401  (`_legacy` adds its aliases)
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric
from jaxmetrics.engine.derived import Derived
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.engine.values import Masked, Weighted
from jaxmetrics.episodes.tracker import Episodes
from jaxmetrics.results.record import Record, Writer
from jaxmetrics.stats.bins import Categories, Heatmap, Histogram
from jaxmetrics.stats.by import By
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.last import Last
from jaxmetrics.stats.magnitude import Magnitude
from jaxmetrics.stats.quantiles import Quantiles
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Counter, Max, Min, Sum
from jaxmetrics.stats.summary import Summary
from jaxmetrics.stats.tasks import Accuracy, Auc, Calibration, Classification, Regression
from jaxmetrics.stats.top import Top
from jaxmetrics.stats.window import Window
from jaxmetrics.stats.wrappers import From, Replicated

if _typing.TYPE_CHECKING:
    from jaxmetrics import testing, writers
    from jaxmetrics.analysis.compare.comparison import compare
    from jaxmetrics.analysis.diagnosis import diagnose
    from jaxmetrics.analysis.load.loading import read_runs
    from jaxmetrics.analysis.page.document import to_html
    from jaxmetrics.analysis.plot.comparison import plot_comparison
    from jaxmetrics.analysis.plot.curves import plot_runs
    from jaxmetrics.analysis.status.watching import read_status
    from jaxmetrics.host.checkpoints import from_checkpoint, load, save, to_checkpoint
    from jaxmetrics.host.results import summarize
    from jaxmetrics.loggers.metrics_logger import MetricsLogger
    from jaxmetrics.reporting.reporter import Reporter
    from jaxmetrics.reporting.short_episodes import warn_short_episodes
    from jaxmetrics.runs.reading import read_run
    from jaxmetrics.taps import collect, scope, tap, tap_grad, watch
    from jaxmetrics.taps.models.instrumentation import instrument

# What runs on the host is imported at first use, so that a program pays only for what it calls.
_ON_FIRST_USE = {
    "MetricsLogger": "loggers.metrics_logger",
    "Reporter": "reporting.reporter",
    "collect": "taps",
    "compare": "analysis.compare.comparison",
    "diagnose": "analysis.diagnosis",
    "from_checkpoint": "host.checkpoints",
    "instrument": "taps.models.instrumentation",
    "load": "host.checkpoints",
    "plot_comparison": "analysis.plot.comparison",
    "plot_runs": "analysis.plot.curves",
    "read_run": "runs.reading",
    "read_runs": "analysis.load.loading",
    "read_status": "analysis.status.watching",
    "save": "host.checkpoints",
    "scope": "taps",
    "summarize": "host.results",
    "tap": "taps",
    "tap_grad": "taps",
    "testing": "testing",
    "to_checkpoint": "host.checkpoints",
    "to_html": "analysis.page.document",
    "warn_short_episodes": "reporting.short_episodes",
    "watch": "taps",
    "writers": "writers",
}

__all__ = [
    "Accuracy",
    "Auc",
    "Batch",
    "By",
    "Calibration",
    "Categories",
    "Classification",
    "Counter",
    "Derived",
    "Ema",
    "Episodes",
    "From",
    "Heatmap",
    "Histogram",
    "InputMetric",
    "Last",
    "Magnitude",
    "Masked",
    "Max",
    "Mean",
    "Metric",
    "Metrics",
    "MetricsLogger",
    "Min",
    "Quantiles",
    "Ratio",
    "Record",
    "Regression",
    "Replicated",
    "Reporter",
    "Sum",
    "Summary",
    "Top",
    "Weighted",
    "Window",
    "Writer",
    "collect",
    "compare",
    "diagnose",
    "episodes",
    "from_checkpoint",
    "instrument",
    "load",
    "plot_comparison",
    "plot_runs",
    "protocol",
    "read_run",
    "read_runs",
    "read_status",
    "save",
    "scope",
    "summarize",
    "tap",
    "tap_grad",
    "testing",
    "to_checkpoint",
    "to_html",
    "warn_short_episodes",
    "watch",
    "writers",
]


if not _typing.TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> _typing.Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
        globals()[name] = module if _ON_FIRST_USE[name] == name else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
