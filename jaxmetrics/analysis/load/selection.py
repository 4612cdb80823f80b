"""Finds the config entries, values and runs that the user means by what they typed."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence

from jaxmetrics.analysis.load.frames import CONFIG
from jaxmetrics.analysis.load.run import LoadedRun, first_few, hashable
from jaxmetrics.core.keys import Key, as_key, is_under, suggestion
from jaxmetrics.core.patterns import selects
from jaxmetrics.results.layers import in_number_order
from jaxmetrics.runs.configs import is_same

RUN = "run"  # stands for the run's name without its seed and config, wherever an entry can

Where = Mapping[str, Sequence[str]]  # for each config entry, the values that a run may have


def entry_names(runs: Sequence[LoadedRun], names: str | Iterable[str]) -> list[str]:
    """The config entries that the user named, checked against those that the runs have."""
    known = {RUN}.union(*(run.config for run in runs))
    listed = [names] if isinstance(names, str) else list(names)
    found = [name if name in known else str(name).removeprefix(CONFIG) for name in listed]
    for name in found:
        if name not in known:
            raise KeyError(f"No run has the config entry {name!r}. {suggestion(name, known)}")
    if not found:
        raise ValueError(f"by is empty. Name a config entry, or {RUN!r} for the runs' names.")
    return list(dict.fromkeys(found))


def keys_under(wanted: Key | Iterable[Key], known: set[str]) -> list[str]:
    """The keys that the user's names or patterns fit, with all that are nested under them."""
    chosen = []
    for key in map(as_key, [wanted] if isinstance(wanted, str | int) else wanted):
        fits = selects if "*" in key else is_under
        found = sorted((each for each in known if fits(each, key)), key=in_number_order)
        if not found:
            raise KeyError(
                f"No run has a curve {key!r}. {suggestion(key, known)} "
                "Images, histograms, series and texts are not curves."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def value_of(run: LoadedRun, name: str) -> Hashable:
    """A run's value for a config entry or for `RUN`, or None."""
    return run.config.get(name, run.experiment if name == RUN else None)


def runs_where(runs: list[LoadedRun], where: Where) -> list[LoadedRun]:
    """The runs that have, for every entry, one of the values given for it.

    A run whose config could not be read is kept, so that it is reported and does not just vanish.
    """
    kept = runs
    for given, wanted in where.items():
        (entry,) = entry_names(runs, given)
        present = list(dict.fromkeys(value_of(run, entry) for run in runs))
        allowed = set()
        for text in wanted:
            found = matching(text, present)
            if not found and not (entry == RUN and any(run.name == text for run in runs)):
                raise ValueError(_no_such_value(entry, text, present))
            allowed.update(found)
        kept = [
            run
            for run in kept
            if run.error or value_of(run, entry) in allowed or (entry == RUN and run.name in wanted)
        ]
    if where and not kept:
        conditions = (f"{entry}={' or '.join(wanted)}" for entry, wanted in where.items())
        raise ValueError(f"No run has all of these at once: {', '.join(conditions)}.")
    return kept


def _no_such_value(entry: str, text: str, present: Sequence[Hashable]) -> str:
    numbers = sorted(value for value in present if isinstance(value, int | float))
    others = sorted(str(value) for value in present if not isinstance(value, int | float | None))
    values = first_few([*map(str, numbers), *others], 8)
    message = f"No run has {entry}={text}. Its values are {values}."
    if all(matching(part, present) for part in text.split(",")):
        message += " For several values, give --where once for each."
    return message


def matching(wanted: object, values: Iterable[Hashable]) -> list[Hashable]:
    """The values that equal `wanted`. If none does, those that are the same in another spelling.

    The command line and JSON's keys give only text, so `"1e-3"` must find 0.001.
    """
    values, meant = list(values), _parsed(wanted)
    return [value for value in values if value == wanted] or [
        value for value in values if str(value) == str(wanted) or is_same(_parsed(value), meant)
    ]


def _parsed(value: object) -> Hashable:
    """The number, bool or list that a text spells, or else the value as it is."""
    if isinstance(value, str):
        for parse in (json.loads, float):  # JSON refuses `.5`
            try:
                return hashable(parse(value))
            except ValueError:
                continue
    return hashable(value)
