"""Finds the runs in the user's folders, and gives each its name and config. No log is read yet."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

from jaxmetrics.analysis.load.run import JOB_SEED, LoadedRun, hashable, is_seed
from jaxmetrics.core.keys import join
from jaxmetrics.results.record import SEED
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import storage
from jaxmetrics.runs.configs import StoredConfig, read_config
from jaxmetrics.runs.finding import Source, find_sources, nothing_found
from jaxmetrics.runs.storage import Location

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder] | Mapping[str, Folder | Iterable[Folder]]

UNREADABLE = (ImportError, OSError, ValueError)  # what one bad file can raise

# `seed_3` and `ppo_seed_3` are ours. Other tools' runs are often named `seed3` or `ppo-seed=3`.
_SEED = re.compile(r"(?:\A|[/_,-])seed[_=-]?(-?[0-9]+)(?=/|\Z)", re.IGNORECASE)

_ConfigOf = Callable[[Source], StoredConfig | None]


def config_of(source: Source) -> StoredConfig | None:
    """The config that is stored beside a log, if there is one."""
    return None if source.may_be_no_log else read_config(source.files[0].parent)


def find_runs(folders: Folders, config_of: _ConfigOf = config_of) -> list[LoadedRun]:
    """The runs, with empty logs. A damaged config, or a folder with no log, is a run's `error`.

    A caller that looks again and again passes a `config_of` that remembers what it has read.
    """
    runs = []
    for label, some in folders.items() if isinstance(folders, Mapping) else [(None, folders)]:
        roots = _roots_by_name(some)
        if label is not None and not roots:
            raise ValueError(f"There are no runs under the label {label!r}.")
        label = None if label is None else str(label)
        for name, root in roots.items():
            prefix = join(label or "", name if len(roots) > 1 else "")
            runs += _runs_under(root, prefix, label, config_of)
    return with_safe_names(runs)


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


def with_safe_names(runs: Iterable[LoadedRun]) -> list[LoadedRun]:
    """Takes out any secret in a folder's name, and numbers the names that then agree."""
    safe, counts = [], collections.Counter[str]()
    for run in runs:
        name, experiment = without_secrets(run.name), without_secrets(run.experiment)
        if (name, experiment) != (run.name, run.experiment):
            counts[name] += 1
            name += f" ({counts[name]})" if counts[name] > 1 else ""
            run = dataclasses.replace(run, name=name, experiment=experiment)
        safe.append(run)
    return safe


def _roots_by_name(folders: Folder | Iterable[Folder]) -> dict[str, Location]:
    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    roots = list(dict.fromkeys(map(storage.locate, listed)))
    named = {_short_name(root): root for root in roots}
    return named if len(named) == len(roots) else {str(root): root for root in roots}


def _short_name(root: Location) -> str:
    root = Path(os.path.abspath(root)) if isinstance(root, Path) else root
    if root.name in ("metrics.jsonl", "metrics.csv"):
        return root.parent.name
    return re.sub(r"\.(csv|jsonl)\Z", "", root.name)


def _runs_under(
    root: Location, prefix: str, label: str | None, config_of: _ConfigOf
) -> list[LoadedRun]:
    """`prefix` goes before the runs' names, and a `label` takes its place in their experiments'."""
    sources, root_name = find_sources(root), _short_name(root)
    if not sources:
        if not root.exists():
            raise nothing_found(root)
        name = prefix or root_name
        return [LoadedRun(name, name, {}, frozenset(), error=nothing_found(root))]
    runs = []
    names = collections.Counter(source.name for source in sources)
    for source in sources:
        name = join(prefix, source.name) or ("." if root_name in names else root_name)
        if names[source.name] > 1 and source.may_be_no_log:
            name += Path(source.files[0].name).suffix
        run = LoadedRun(name, name, {}, frozenset(), source=source)
        try:
            config, own = _entries(config_of(source), join(root_name, source.name))
        except UNREADABLE as error:
            runs.append(dataclasses.replace(run, error=error))
            continue
        if label is None:
            experiment = experiment_of(name, own) or experiment_of(root_name, own)
            experiment = experiment or (root_name if all(map(is_seed, own)) else root.parent.name)
        else:
            experiment = join(label, experiment_of(source.name, own))
        runs.append(dataclasses.replace(run, experiment=experiment, config=config, own_entries=own))
    return unseeded_apart(runs)


def _seed_in(name: str) -> int | None:
    """The seed that a run's name tells, if any."""
    seeds = _SEED.findall(name)
    return int(seeds[-1]) if seeds else None


def _entries(stored: StoredConfig | None, name: str) -> tuple[dict[str, Hashable], frozenset[str]]:
    """A run's config, and which of the entries are its own."""
    config, own = (dict(stored.config), dict(stored.run_config)) if stored else ({}, {})
    run = stored.run if stored else None
    index = _seed_in(run) if isinstance(run, str) else run
    seed = _seed_in(name) if index is None else index
    if seed is not None and not any(map(is_seed, own)):
        entry = next((entry for entry in config if entry.lower() == SEED), SEED)
        if index is not None and entry in config:  # under `vmap`, a run's index is its seed
            config[JOB_SEED] = config.pop(entry)
        own[entry] = config.get(entry, seed)
    return {name: hashable(value) for name, value in (config | own).items()}, frozenset(own)
