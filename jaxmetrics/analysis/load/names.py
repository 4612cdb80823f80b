"""What a run's name tells: its seed, and the experiment that it is a seed of."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from urllib.parse import unquote

from jaxmetrics.analysis.load.run import LoadedRun, is_seed
from jaxmetrics.core.keys import join

# `seed_3` and `ppo_seed_3` are ours. Other tools' runs are often named `seed3` or `ppo-seed=3`.
_SEED = re.compile(r"(?:\A|[/_,-])seed[_=-]?(-?[0-9]+)(?=/|\Z)", re.IGNORECASE)


def seed_in(name: str) -> int | None:
    """The seed that a run's name tells, if any."""
    seeds = _SEED.findall(name)
    return int(seeds[-1]) if seeds else None


def experiment_of(name: str, own_entries: Iterable[str]) -> str:
    """A run's name without its seed and config: `a/ppo` for `a/ppo,lr=0.1,seed=3`."""
    spelt = {entry.replace("/", ".") for entry in own_entries}
    parent, _, last = name.rpartition("/")
    for entry in re.finditer(r"(?:\A|,)([^,=]+)=", last):
        if unquote(entry[1]) in spelt:
            last = last[: entry.start()]
            break
    rest = _SEED.sub("", join(parent, last))
    return unquote(rest if name.startswith("/") else rest.removeprefix("/"))


def unseeded_apart(runs: list[LoadedRun]) -> list[LoadedRun]:
    """Gives a run with no seed its own experiment, if other runs of that name have seeds.

    Such a run is often a log of the whole job, and must not be pooled as one more seed.
    """
    has_seed = [any(map(is_seed, run.own_entries)) for run in runs]
    seeded = {run.experiment for run in itertools.compress(runs, has_seed)}
    return [
        dataclasses.replace(run, experiment=f"{run.experiment} (no seed)")
        if run.experiment in seeded and not is_seeded
        else run
        for run, is_seeded in zip(runs, has_seed, strict=True)
    ]
