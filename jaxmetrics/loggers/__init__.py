"""`MetricsLogger`, and the host accumulator that it shares with `jaxmetrics.logs`."""
