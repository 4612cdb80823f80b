"""The catalogue of metrics, written against the protocol in `core`.

Each metric is a frozen dataclass of settings with pure methods, and its state has a fixed size.
`simple` has the shortest ones, and is the place to start. `summary` shows a second pass,
`bins` and `quantiles` count through `tally`, `by` wraps any other metric, and `tasks` has the
scores of classifiers and regressors.
"""
