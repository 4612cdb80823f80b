"""Names the runs of one report, such as the seeds under a `vmap`.

A run is known by its `run` and its own config. Its folder's name and its ids in W&B and MLflow
follow from those, so a change to how they are chosen would stop older runs from resuming.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxmetrics.reporting import configs
from jaxmetrics.reporting.request import checked_run
from jaxmetrics.results.record import SEED, Run, RunId, run_id

Identity = tuple[Run, dict[str, Any]]  # a run, and its own config


def identities(runs: Sequence[Run], config: dict[str, list[Any]], numbered: bool) -> list[Identity]:
    """Each run with its own config. If `numbered`, runs that are otherwise equal become seeds."""
    if numbered and not config:
        return [(n if run is None else f"{run}_seed_{n}", {}) for n, run in enumerate(runs)]
    found = [(run, {name: x[n] for name, x in config.items()}) for n, run in enumerate(runs)]
    if numbered and SEED not in config:
        seen: collections.Counter[RunId] = collections.Counter()
        for run, own in found:
            group = run_id(run, own)
            own[SEED] = seen[group]
            seen[group] += 1
    return found


def along_axes(run: Any, config: Any, shape: tuple[int, ...]) -> list[Identity]:
    """The runs along seed axes of that shape, in row-major order, or the one run of no axes."""
    run, own = checked_run(run), configs.run_config(config, shape)
    if traced := [name for name, value in own.items() if isinstance(value, jax.Array)]:
        raise TypeError(f"config {traced[0]!r} is being traced. Under jit, use Reporter.stream.")
    if shape and isinstance(run, int):
        raise ValueError("A 'seed' axis numbers its own runs. Give run= a name, or leave it out.")
    found = identities([run] * math.prod(shape), own, bool(shape))
    if shape and (repeated := repeats(found)):
        raise collision(found[repeated[0]])
    return found


def repeats(found: Sequence[Identity]) -> list[int]:
    """The positions of those that equal an earlier one."""
    first: dict[RunId, int] = {}
    return [n for n, identity in enumerate(found) if first.setdefault(run_id(*identity), n) != n]


def collision(identity: Identity) -> ValueError:
    return ValueError(
        f"Several seeds or devices report to one run, with run={identity[0]!r} and "
        f"config={identity[1]}. Give each its own run= or config=. Floats in a config are compared "
        "as float32."
    )
