"""A `Reporter` callback that warns of episodes that ended too soon."""

import logging
from typing import Any

import numpy as np

from jaxmetrics.core.keys import DROPPED, NONFINITE
from jaxmetrics.core.record import Record
from jaxmetrics.episodes.endings import SHORT_EPISODES


def warn_short_episodes(record: Record) -> None:
    """Warns of each episode that `episodes.short_episodes` logged, with its parameters.

    Pass it as `Reporter(writers, callbacks=[warn_short_episodes])`. The warnings go to the
    standard logger named `jaxmetrics`, which prints to stderr unless logging is configured.
    """
    results = record.flat()
    where = f"step {record.step}" + ("" if record.run is None else f" of run {record.run}")
    for key in results:
        if key.split("/")[-2:] == [SHORT_EPISODES, "length"] and not key.startswith("_"):
            for message in _messages(results, key):
                logging.getLogger("jaxmetrics").warning("By %s, %s", where, message)


def _messages(results: dict[str, Any], length_key: str) -> list[str]:
    lengths = _series(results, length_key)
    parent = length_key.removesuffix("length") + "parameters/"
    columns = {}
    for key in results:
        if key.startswith(parent):
            # A skipped value takes no slot, so the others can no longer be matched to episodes.
            if f"{NONFINITE}/{key}" in results:
                texts = ["? (not always finite)"] * len(lengths)
            else:
                texts = [f"{value:.7g}" for value in _series(results, key)]
            columns[key.removeprefix(parent)] = texts
    messages = []
    for length, *row in zip(lengths, *columns.values(), strict=True):
        parameters = ", ".join(map("{}={}".format, columns, row))
        steps = f"{length:.0f} step" + "s" * int(length != 1)
        messages.append(f"an episode ended after only {steps}" + f": {parameters}" * bool(row))
    if dropped := results.get(f"{DROPPED}/{length_key}"):
        messages.append(f"{dropped} more ended too soon. To see them, enlarge {length_key!r}.")
    return messages


def _series(results: dict[str, Any], key: str) -> np.ndarray:
    values = np.asarray(results[key], np.float64)
    if values.ndim != 1:
        raise ValueError(
            f"warn_short_episodes needs each episode's own value of {key!r}, but got shape "
            f"{values.shape}. Log short_episodes(...) as Window(10, reduce=None, lifetime=False)."
        )
    return values[~np.isnan(values)]
