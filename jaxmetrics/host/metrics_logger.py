"""The path by which older pickles name `MetricsLogger`."""

from jaxmetrics.loggers.metrics_logger import MetricsLogger as MetricsLogger
