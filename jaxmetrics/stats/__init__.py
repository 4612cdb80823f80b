"""The catalogue of metrics, a file per family."""
