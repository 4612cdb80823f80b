"""A `Reporter` callback that warns of episodes that ended too soon."""

import logging
from typing import Any

import numpy as np

from jaxmetrics.core.keys import DROPPED, NONFINITE
from jaxmetrics.episodes.endings import DIGIT_BITS, DIGITS, SHORT_EPISODES
from jaxmetrics.results.record import Record


def warn_short_episodes(record: Record) -> None:
    """Warns of each episode that `episodes.short_episodes` logged, with its parameters.

    Pass it as `Reporter(writers, callbacks=[warn_short_episodes])`. The warnings go to the
    standard logger named `jaxmetrics`, which prints to stderr unless logging is configured.

    Example:
        >>> episodes = jm.Episodes(2, autoreset="same_step", min_length=5)
        >>> episodes, finished = episodes.step(jnp.ones(2), jnp.array([False, True]))
        >>> seeds = jnp.array([7, 123456789])
        >>> short = jm.episodes.short_episodes(finished, {"seed": seeds}, exact=True)
        >>> metrics = jm.Metrics().log("episode", short, jm.Window(10, reduce=None, lifetime=False))
        >>> with jm.Reporter([], callbacks=[jm.warn_short_episodes]) as reporter:
        ...     metrics = reporter.report(metrics, step=3)

        This logs "By step 3, an episode of environment 1 ended after only 1 step: seed=123456789".
    """
    results = record.flat()
    run = [] if record.run is None else [str(record.run)]
    run += [f"{name}={value}" for name, value in record.run_config.items()]
    where = f"step {record.step}" + f" of run {','.join(run)}" * bool(run)
    for key in results:
        if key.split("/")[-2:] == [SHORT_EPISODES, "length"] and not key.startswith("_"):
            for message in _messages(results, key):
                logging.getLogger("jaxmetrics").warning("By %s, %s", where, message)


def _messages(results: dict[str, Any], length_key: str) -> list[str]:
    lengths = _series(results, length_key)
    root = length_key.removesuffix("length")
    parent = f"{root}parameters/"
    names = [key.removeprefix(parent) for key in results if key.startswith(parent)]
    columns = [_texts(results, root, name, len(lengths)) for name in names]
    subjects = ["an episode"] * len(lengths)
    if f"{root}env" in results:
        subjects = [f"an episode of environment {x:.0f}" for x in _series(results, f"{root}env")]
    messages = []
    for subject, length, *row in zip(subjects, lengths, *columns, strict=True):
        parameters = ", ".join(map("{}={}".format, names, row))
        steps = f"{length:.0f} step" + "s" * int(length != 1)
        messages.append(f"{subject} ended after only {steps}" + f": {parameters}" * bool(row))
    if dropped := results.get(f"{DROPPED}/{length_key}"):
        messages.append(f"{dropped} more ended too soon. To see them, enlarge {length_key!r}.")
    return messages


def _texts(results: dict[str, Any], root: str, name: str, count: int) -> list[str]:
    """One parameter's value in each episode."""
    key = f"{root}parameters/{name}"
    # A skipped value takes no slot, so the others can no longer be matched to episodes.
    if f"{NONFINITE}/{key}" in results:
        return ["? (not always finite)"] * count
    if f"{root}digits/{name}/0" in results:
        digits = np.transpose([_series(results, f"{root}digits/{name}/{n}") for n in range(DIGITS)])
        return [str(sum(int(x) << DIGIT_BITS * n for n, x in enumerate(row))) for row in digits]
    note = " (rounded; short_episodes keeps integers whole with exact=True)"
    return [f"{x:.7g}{note if abs(x) >= 1e7 else ''}" for x in _series(results, key)]


def _series(results: dict[str, Any], key: str) -> np.ndarray:
    values = np.asarray(results[key], np.float64)
    if values.ndim != 1:
        raise ValueError(
            f"warn_short_episodes needs each episode's own value of {key!r}, but got shape "
            f"{values.shape}. Log short_episodes(...) as Window(10, reduce=None, lifetime=False)."
        )
    return values[~np.isnan(values)]
