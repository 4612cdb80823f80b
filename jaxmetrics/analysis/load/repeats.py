"""Leaves each curve with one value at each step.

Values that follow each other at one step, as when several episodes end together, give their mean.
A key that goes back and repeats steps was logged by a job that started again. The later attempt
then replaces the earlier from that step on, so that no curve mixes two.
"""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Literal

import numpy as np

from jaxmetrics.analysis.load.run import LoadedRun, is_seed, named
from jaxmetrics.core.keys import NONFINITE, is_under
from jaxmetrics.runs.logs import Curve, empty_log, in_last_attempts, starts_again

Repeats = Literal["mean", "last"] | None  # None stands for the default


def without_repeats(runs: Iterable[LoadedRun], repeats: Repeats) -> list[LoadedRun]:
    """The runs with their curves sorted by step. One that holds several seeds gets an error."""
    repeats = "mean" if repeats is None else repeats
    if repeats not in ("mean", "last"):
        raise ValueError(f"repeats is 'mean' or 'last', but got {repeats!r}.")
    settled, restarted = [], []
    for run in runs:
        log = run.log
        if any(is_seed(key) and _holds_several_seeds(log.curves[key]) for key in log.curves):
            message = (
                f"{run.name!r} has several seeds at each step. Give each seed its own file, or "
                "pass a frame with the columns run, step and config/seed."
            )
            settled.append(dataclasses.replace(run, log=empty_log(), error=ValueError(message)))
            continue
        times = _joined(log.times, "last")
        counts = {key: curve for key, curve in log.curves.items() if is_under(key, NONFINITE)}
        curves = {key: curve for key, curve in log.curves.items() if key not in counts}
        went_back = {key: steps for key, (steps, _) in curves.items() if starts_again(steps)}
        if repeats == "mean" and went_back:
            restarted.append(run)
            redone = np.unique(
                np.concatenate([x[~in_last_attempts(x)] for x in went_back.values()])
            )
            curves = {
                key: _last_attempts(curve, None if key in went_back else redone)
                for key, curve in curves.items()
            }
            kept = [steps for steps, _ in (curves | counts).values()]
            is_kept = np.isin(times[0], np.concatenate(kept))
            times = times[0][is_kept], times[1][is_kept]
        curves = {key: _joined(curve, repeats) for key, curve in curves.items()}
        curves |= {key: _joined(curve, "sum") for key, curve in counts.items()}
        copies = {key: _joined(curve, repeats) for key, curve in log.copies.items()}
        log = dataclasses.replace(log, times=times, curves=curves, copies=copies)
        settled.append(dataclasses.replace(run, log=log))
    if restarted:
        warnings.warn(
            f"The log of {named(restarted)} goes back and repeats steps, as after a restart. The "
            "earlier values from that step on are left out. To keep the last value at every step "
            "instead, pass read_runs(repeats='last') or --repeats last.",
            stacklevel=1,
        )
    return settled


def in_step_order(curve: Curve) -> Curve:
    """One curve as `without_repeats` leaves it by default."""
    return _joined(_last_attempts(curve) if starts_again(curve[0]) else curve, "mean")


def _joined(curve: Curve, how: Repeats | Literal["sum"]) -> Curve:
    if (curve[0][1:] > curve[0][:-1]).all():
        return curve
    order = np.argsort(curve[0], kind="stable")
    steps, starts, sizes = np.unique(curve[0][order], return_index=True, return_counts=True)
    values = curve[1][order]
    if how == "sum":
        return steps, np.add.reduceat(values, starts)
    last = values[starts + sizes - 1]
    differs = np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)
    if how == "last" or not differs.any():  # so that integers stay exact
        return steps, last
    with np.errstate(invalid="ignore"):  # +inf and -inf have no mean, so the last one stays
        means = np.add.reduceat(values / np.repeat(sizes, sizes), starts)
    return steps, np.where(differs & ~np.isnan(means), means, last)


def _last_attempts(curve: Curve, redone: np.ndarray | None = None) -> Curve:
    """`redone` has the steps that other keys repeat. A rare key may repeat just its last one."""
    steps, values = curve
    stays = in_last_attempts(steps)
    if redone is not None:
        stays[:-1] &= (steps[:-1] != steps[1:]) | ~np.isin(steps[:-1], redone)
    return steps[stays], values[stays]


def _holds_several_seeds(seeds: Curve) -> bool:
    points = np.unique(np.stack(seeds), axis=1)
    return points.shape[1] > 1.5 * len(np.unique(seeds[0]))
