"""The file that holds a run's config, with any other configs that it had before a restart.

Whether two values are equal is decided in one place, `record.comparable`. The functions here
apply that rule to whole configs, for the writers and for `analysis`.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmetrics.results.record import Record, Run, RunId, comparable, run_id
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.results.text import encodable
from jaxmetrics.runs import storage
from jaxmetrics.runs.storage import Location

FILE_NAME = "metrics.config.json"
VERSION = 1

_SPELLINGS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ROOT: RunId = (None, ())  # the run whose folder the user named


class StoredConfig(NamedTuple):
    """A run's config file.

    Attributes:
        config: The newest values, the job's joined with `run_config`.
        earlier: For each config that was replaced, oldest first, a dict of that `config`, the
            time `replaced_at`, and the first `step` under the next one.
    """

    run: Run
    run_config: dict[str, Any]
    config: dict[str, Any]
    earlier: list[dict[str, Any]]


def read_config(folder: Location) -> StoredConfig | None:
    """The config of the run in a folder, if it has one, with any secrets taken out."""

    def parse(fields: dict[str, Any]) -> StoredConfig:
        run, fields = without_secrets(fields["run"]), _from_json(without_secrets(fields))
        own, config = dict(fields["run_config"]), dict(fields["config"])
        return StoredConfig(run, own, config, list(fields["earlier"]))

    return storage.read_json(folder / FILE_NAME, VERSION, parse)


def check_same_run(folder: Location, held: RunId, new: RunId) -> None:
    """Raises if the names of two different runs lead to the same folder."""
    if held != new and _ROOT not in (held, new):
        names = [f"run={run!r} with config={dict(config)}" for run, config in (held, new)]
        raise ValueError(
            f"{folder} holds {names[0]}, so {names[1]} cannot go there too. Rename one of them."
        )


def changes_by(folder: Location, record: Record) -> str:
    """How a record's config differs from the folder's, in words. Raises if it is another run's."""
    return _changes(_checked_config(folder, record), record)


def store_config(folder: Location, record: Record, replaces: bool) -> None:
    """Writes the record's config. If the folder has other values, it warns and keeps both.

    Unless it `replaces` those, the record's config is the one that goes under `earlier`.
    """
    stored = _checked_config(folder, record)
    changes = _changes(stored, record) if stored else ""
    if stored is None:
        stored = StoredConfig(record.run, record.run_config, record.config, [])
    else:
        new = stored.run_config | _from_json(record.config)
        kept, other = (new, stored.config) if replaces else (stored.config, new)
        is_known = not replaces and any(not differences(x["config"], new) for x in stored.earlier)
        if not changes or is_known:
            return
        earlier = {"config": other, "replaced_at": record.time, "step": int(record.step)}
        stored = stored._replace(config=kept, earlier=[*stored.earlier, earlier])
    fields = without_secrets({"version": VERSION, **stored._asdict()})
    # JSON has no NaN or inf, so those become strings.
    text = json.dumps(json.loads(json.dumps(fields), parse_constant=str), indent=1)
    storage.replace(folder / FILE_NAME, [f"{text}\n".encode()])
    if changes and replaces:
        warn_of_changes(without_secrets(str(folder)), changes, FILE_NAME)


def _checked_config(folder: Location, record: Record) -> StoredConfig | None:
    stored = read_config(folder)
    if stored is not None:
        new = run_id(record.run, _from_json(without_secrets(record.run_config)))
        check_same_run(folder, run_id(stored.run, stored.run_config), new)
    return stored


def _changes(stored: StoredConfig | None, record: Record) -> str:
    # A job that was given no config, such as an evaluation script, takes the run's for its own.
    if record.config.keys() == record.run_config.keys():
        return ""
    old, own = (stored.config, stored.run_config) if stored else (record.run_config, {})
    return differences(old, own | _from_json(without_secrets(record.config)))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The entries in which two configs differ, in words. Floats are compared as float32."""

    def shown(config: Mapping[str, Any], name: str) -> str:
        return repr(config[name]) if name in config else "absent"

    return ", ".join(
        f"{name} was {shown(old, name)} and is {shown(new, name)}"
        for name in {**old, **new}
        if (name in old) != (name in new) or not is_same(old[name], new[name])
    )


def is_same(old: Any, new: Any) -> bool:
    """Whether two config values are equal, with floats compared as float32."""
    return comparable(old) == comparable(new)


def spelt_alike(configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The configs with one spelling for values that are equal, so that `==` can compare them.

    Of a learning rate that one job had as 0.0003 and another as float32, the shorter is kept.
    Values must be hashable.
    """
    distinct = dict.fromkeys(item for config in configs for item in config.items())
    shortest: dict[tuple[str, Any], Any] = {}
    chosen = {
        (name, value): shortest.setdefault((name, comparable(value)), value)
        for name, value in sorted(distinct, key=lambda item: len(repr(item[1])))
    }
    return [
        {name: x if x == chosen[name, x] else chosen[name, x] for name, x in config.items()}
        for config in configs
    ]


def warn_of_changes(run: str, changes: str, kept_in: str) -> None:
    """Tells that a run goes on with other values."""
    warnings.warn(
        f"{run} goes on with another config: {changes}. Both are kept, in {kept_in}.", stacklevel=1
    )


def dashboard_config(record: Record) -> dict[str, Any]:
    """The record's config, with names and texts that can be encoded."""
    return {
        encodable(name): encodable(value) if isinstance(value, str) else value
        for name, value in record.config.items()
    }


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return _SPELLINGS.get(value, value) if isinstance(value, str) else value
