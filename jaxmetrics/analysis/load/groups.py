"""Decides which runs are pooled as the seeds of one experiment."""

import collections
import numbers
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from jaxmetrics.analysis.load.frames import CONFIG
from jaxmetrics.analysis.load.run import LoadedRun, is_seed, named
from jaxmetrics.analysis.load.selection import RUN, value_of

Group = tuple[Any, ...]  # a value for each entry of `by`

_SERIAL = re.compile(r"[\da-f]{8,}(-[\da-f]{4,})*|\d+")  # a hash, a UUID or a number


def swept_entries(runs: Sequence[LoadedRun], task: str | None) -> list[str]:
    """The entries of the runs' own configs that vary, apart from the seed and the task."""
    own = set().union(*(run.settings for run in runs)) - {task}
    return [name for name in differing_entries(runs) if name in own]


def differing_entries(runs: Sequence[LoadedRun]) -> list[str]:
    """The config entries in which the runs are not all the same."""
    names = sorted(set().union(*(run.config for run in runs)))
    return [name for name in names if len(_values(runs, name)) > 1]


def group_runs(
    runs: Sequence[LoadedRun], by: Sequence[str], task: str | None
) -> dict[Group, list[LoadedRun]]:
    """The runs of each group. A run with no entry of `by`, such as a baseline, goes by its name."""
    groups = collections.defaultdict(list)
    for run in runs:
        values = [value_of(run, name) for name in by]
        if RUN not in by and run.config.keys().isdisjoint(by) and run.settings <= {task}:
            values[0] = run.experiment
        groups[tuple(values)].append(run)
    for group, members in groups.items():
        for pooled in by_task(members, task).values():
            _check_pooling(pooled, label(group, by))
    return dict(groups)


def by_task(runs: Sequence[LoadedRun], task: str | None) -> dict[Hashable, list[LoadedRun]]:
    """The runs of each task, in order. With no `task`, they are all under None."""
    if task is not None and (lacking := [run for run in runs if value_of(run, task) is None]):
        raise ValueError(
            f"{named(lacking)} {'has' if len(lacking) == 1 else 'have'} no config entry {task!r}, "
            "so the task is unknown. Leave such runs out, or fill in the column "
            f"'{CONFIG}{task}' of the frame from read_runs."
        )
    tasks = collections.defaultdict(list)
    for run in runs:
        tasks[None if task is None else value_of(run, task)].append(run)
    return {name: tasks[name] for name in sorted(tasks, key=lambda name: order((name,)))}


def order(group: Group) -> list[tuple[int, Any]]:
    """A sort key for values of any types: numbers, then texts, then missing values."""
    return [(0, v) if isinstance(v, numbers.Real) else (1 + (v is None), str(v)) for v in group]


def label(group: Group, by: Sequence[str]) -> str:
    """What a group is called in a legend, such as `ppo, lr=0.1`. Texts need no entry's name."""
    pairs = [(name, value) for name, value in zip(by, group, strict=True) if value is not None]
    parts = [value if isinstance(value, str) else f"{name}={value}" for name, value in pairs]
    return ", ".join(parts) or f"no {', '.join(by)}"


def _values(runs: Sequence[LoadedRun], name: str) -> dict[Hashable, LoadedRun]:
    """Each value that an entry takes, with a run that has it."""
    return {run.config.get(name): run for run in runs}


def _check_pooling(runs: Sequence[LoadedRun], group: str) -> None:
    """Raises unless the runs can be seeds of one experiment."""
    differing = [name for name in differing_entries(runs) if not is_seed(name)]
    for name in differing:
        if any(name in run.own_entries for run in runs):
            (first, one), (second, other), *_ = _values(runs, name).items()
            raise ValueError(
                f"The runs of {group!r} differ in {name!r} ({first!r}, {second!r}), as "
                f"{named([one, other])} do, so they are not seeds of one experiment. Add {name!r} "
                "to by, make it the task, or choose runs with --where or from read_runs' frame."
            )
    _check_seeds_differ(runs, group)
    if differing:  # a job's config often holds a host's name or a date
        warnings.warn(
            f"The runs of {group!r} are pooled, though their jobs' configs differ in "
            f"{', '.join(map(repr, differing))}, as those of "
            f"{named(_values(runs, differing[0]).values())} do. Add to by whatever changes the "
            "result.",
            stacklevel=1,
        )
    _check_names_agree(runs, group)


def _check_seeds_differ(runs: Sequence[LoadedRun], group: str) -> None:
    first_with: dict[frozenset[tuple[str, Hashable]], LoadedRun] = {}
    for run in runs:
        if run.seeds and first_with.setdefault(run.seeds, run) is not run:
            twins = [first_with[run.seeds], run]
            seed = ", ".join(f"{name}={value!r}" for name, value in sorted(run.seeds))
            names = [name for name in differing_entries(twins) if not is_seed(name)]
            if names:
                remedy = f"They differ in {', '.join(map(repr, names))}. Add to by what matters"
            else:
                remedy = f"Only their names differ. Add {RUN!r} to by, give each job its own seed"
            raise ValueError(
                f"{group!r} has {seed} twice, in {named(twins)}, so its runs are not seeds of one "
                f"experiment. {remedy}, or leave one out."
            )


def _check_names_agree(runs: Sequence[LoadedRun], group: str) -> None:
    """Refuses runs such as `train` and `eval`, which have no seed and differ only in their names.

    Names that differ only in a number, a date or a hash, as `trial1` and `trial2` do, are repeats.
    """
    if all(run.seeds for run in runs):
        return
    first_with: dict[frozenset[tuple[str, Hashable]], LoadedRun] = {}
    for run in sorted(runs, key=lambda run: not run.seeds):
        settings = frozenset(item for item in run.config.items() if not is_seed(item[0]))
        other = first_with.setdefault(settings, run)
        stems = {_SERIAL.sub("", each.experiment) for each in (run, other)}
        if len(stems) > 1 and not run.seeds:
            raise ValueError(
                f"{group!r} has {named([other, run])}, but {run.name!r} has no seed, so they may "
                f"be different experiments. Add {RUN!r} to by. If they are seeds of one, fill in "
                f"the column '{CONFIG}seed' of the frame from read_runs."
            )
