"""Sorts runs into the rows of a comparison, and warns of whatever makes a row misleading."""

import math
import warnings
from collections.abc import Hashable, Iterable, Sequence

from jaxmetrics.analysis.compare.scores import Scored, Scores, Scoring
from jaxmetrics.analysis.load import groups
from jaxmetrics.analysis.load.loading import Runs, load_runs
from jaxmetrics.analysis.load.run import LoadedRun, first_few, named
from jaxmetrics.analysis.load.selection import RUN, entry_names
from jaxmetrics.core.keys import NONFINITE, Key, as_key, join, suggestion
from jaxmetrics.runs.logs import first_nonfinite, skipped_values


def score_rows(
    runs: Runs, key: Key, by: str | Iterable[str], task: str | None, scoring: Scoring
) -> tuple[list[str], dict[groups.Group, Scores]]:
    """The names in `by`, and each group's scores in order. The arguments are `compare`'s."""
    loaded = load_runs(runs)
    by = entry_names(loaded, by)
    task = None if task is None else entry_names(loaded, [task])[0]
    if task in by:
        raise ValueError(f"{task!r} is both the task and in by. For a row per task, drop task.")
    compared, key = _runs_of(loaded, as_key(key), by)

    tasks = groups.by_task(compared, task)
    lower_is_better = scoring.is_lower_better(key, tasks)
    scored = {
        id(each.run): each
        for name, members in tasks.items()
        for each in scoring.score_task(members, key, name, lower_is_better)
    }
    window = scoring.window(next(iter(tasks.values())))
    grouped = groups.group_runs(compared, by, task)
    rows = {}
    for group in sorted(grouped, key=groups.order):
        own = groups.by_task(grouped[group], task)
        of_tasks = [[scored[id(run)] for run in own.get(name, [])] for name in tasks]
        rows[group] = Scores(of_tasks, lower_is_better, scoring.interval)
        _warn_of_gaps(groups.label(group, by), rows[group], key, list(tasks), window)
    _warn_of_nonfinite(loaded, scoring.until)
    in_window = [row for row in rows.values() if not _is_out_of_window(row)]
    _warn_of_short_logs(in_window, key, scoring)
    return by, rows


def _runs_of(runs: Sequence[LoadedRun], key: str, by: Sequence[str]) -> tuple[list[LoadedRun], str]:
    """The runs that should have the key. One that died before its first value is among them."""
    known = set().union(*(run.log.curves for run in runs))
    if key not in known and key.removeprefix("results/") in known:
        key = key.removeprefix("results/")
    if key not in known and join(NONFINITE, key) not in known:
        raise KeyError(f"No run has a curve {key!r}. {suggestion(key, known)}")

    def has_key(run: LoadedRun) -> bool:
        return key in run.log.curves or bool(skipped_values(run.log.curves, key)[0].size)

    having = [run for run in runs if has_key(run)]
    their_keys = set().union(*(run.log.curves for run in having))
    # A run named "train" beside one named "eval", with the same seed, is part of one training.
    covered = {frozenset(run.config.items()) for run in having if run.seeds}
    kept: list[LoadedRun] = []
    unrelated: list[LoadedRun] = []
    for run in runs:
        if has_key(run) or RUN in by:
            kept.append(run)
        elif frozenset(run.config.items()) not in covered:
            keys = {each for each in run.log.curves if not each.startswith(NONFINITE)}
            is_alike = not keys or not their_keys.isdisjoint(keys)
            (kept if is_alike and not run.config.keys().isdisjoint(by) else unrelated).append(run)
    if unrelated:
        warnings.warn(
            f"{len(unrelated)} run(s) that log other keys than {key!r} are left out: "
            f"{named(unrelated)}.",
            stacklevel=1,
        )
    return kept, key


def _is_out_of_window(scores: Scores) -> bool:
    """Whether no run of a group has a point to score, though none of them diverged."""
    return all(math.isnan(run.score) and not run.has_nonfinite for run in scores.runs)


def _warn_of_gaps(
    group: str, scores: Scores, key: str, tasks: Sequence[Hashable], window: tuple[float, int]
) -> None:
    counts = dict(zip(tasks, map(len, scores.tasks), strict=True))
    fewest, most = min(counts.values()), max(counts.values())
    thinnest = first_few(repr(name) for name, count in counts.items() if count == fewest)
    if not fewest:
        message = f"{group!r} has no run of the task {thinnest}, so it has no score."
    elif _is_out_of_window(scores):
        message = (
            f"No run of {group!r} has {key!r} in steps {max(0, window[0] + 1):,} to "
            f"{window[1]:,}, so it has no score. Its runs are {_named(scores.runs)}. Choose other "
            "steps with until and last."
        )
    elif fewest == 1 < most and scores.interval == "calibrated":
        message = f"{group!r} has only one run of the task {thinnest}, so it has no interval."
    else:
        return
    warnings.warn(message, stacklevel=1)


def _warn_of_nonfinite(runs: Sequence[LoadedRun], until: int | None) -> None:
    """Looks at every key, since an agent with NaN gradients still collects finite returns."""
    found = [
        f"{run.name!r} ({first.key!r} at step {first.step:,})"
        for run in runs
        if (first := first_nonfinite(run.log.curves)) and (until is None or first.step <= until)
    ]
    if found:
        warnings.warn(
            f"{len(found):,} run(s) had non-finite values, and may have diverged: "
            f"{first_few(found)}.",
            stacklevel=1,
        )


def _warn_of_short_logs(rows: Sequence[Scores], key: str, scoring: Scoring) -> None:
    runs = [run for row in rows for run in row.runs]
    if short := [run for run in runs if run.is_incomplete and not run.has_nonfinite]:
        ends = [int(run.curve[0][-1]) for run in short if run.curve[0].size]
        if any(math.isnan(run.score) for run in short):
            effect = "A row has no score if one of its runs has no point in the scored steps."
        else:
            effect = "They are scored on the steps that they reached."
        advice = (
            f" To compare all runs at a step that these reached, pass until={min(ends)} or "
            f"--until {min(ends)}."
            if ends
            else ""
        )
        warnings.warn(
            f"{len(short):,} run(s) stop logging {key!r} before the others: {_named(short)}. "
            f"{effect}{advice}",
            stacklevel=1,
        )
    if late := [run for run in runs if run.starts_late]:
        warnings.warn(
            f"{len(late):,} run(s) start logging {key!r} later than the others: {_named(late)}. In "
            "curve_mean, their missing steps count as the worst value that the others had there.",
            stacklevel=1,
        )


def _named(scored: Iterable[Scored]) -> str:
    return named(each.run for each in scored)
