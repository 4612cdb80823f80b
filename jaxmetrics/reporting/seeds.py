"""Names the runs of a report, such as the seeds under a `vmap`, and keeps them apart.

A run is known by its `run` and its own config. Its folder's name and its ids in W&B and MLflow
follow from those, so a change to how they are chosen would stop stored runs from resuming.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jaxmetrics.reporting import configs
from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.request import checked_run
from jaxmetrics.results.record import SEED, Run, RunId, run_id


class Identity(NamedTuple):
    """A run and its own config.

    Attributes:
        is_numbered: Whether its seed is just its position, which another call would give again.
    """

    run: Run
    config: dict[str, Any]
    is_numbered: bool = False

    @property
    def id(self) -> RunId:
        return run_id(self.run, self.config)

    def with_entry(self, name: str, number: int) -> "Identity":
        return self._replace(config=self.config | {name: number})


def identities(runs: Sequence[Run], config: dict[str, list[Any]], numbered: bool) -> list[Identity]:
    """Each run with its own config. If `numbered`, runs that are otherwise equal become seeds."""
    if numbered and not config:
        names: list[Run] = [n if run is None else f"{run}_seed_{n}" for n, run in enumerate(runs)]
        return [Identity(name, {}, is_numbered=True) for name in names]
    numbered = numbered and SEED not in config
    found = [
        Identity(run, {name: values[n] for name, values in config.items()}, numbered)
        for n, run in enumerate(runs)
    ]
    seen: collections.Counter[RunId] = collections.Counter()
    for identity in found if numbered else ():
        group = identity.id
        identity.config[SEED] = seen[group]
        seen[group] += 1
    return found


def along_axes(run: Any, config: Any, shape: tuple[int, ...]) -> list[Identity]:
    """The runs along seed axes of that shape, in row-major order, or the one run of no axes."""
    run, own = checked_run(run), configs.run_config(config, shape)
    traced = [name for name, value in own.items() if isinstance(value, jax.Array)]
    if traced:
        raise TypeError(f"config {traced[0]!r} is being traced. Under jit, use Reporter.stream.")
    if shape and isinstance(run, int):
        raise ValueError("A 'seed' axis numbers its own runs. Give run= a name, or leave it out.")
    found = identities([run] * math.prod(shape), own, bool(shape))
    repeated = repeats(found) if shape else []
    if repeated:
        raise collision(found[repeated[0]])
    return found


def repeats(found: Sequence[Identity]) -> list[int]:
    """The positions of those that equal an earlier one."""
    first: dict[RunId, int] = {}
    return [n for n, identity in enumerate(found) if first.setdefault(identity.id, n) != n]


def collision(identity: Identity) -> ValueError:
    return ValueError(
        f"Several seeds or devices report to one run, with run={identity.run!r} and "
        f"config={identity.config}. Give each its own run= or config=. Floats in a config are "
        "compared as float32."
    )


@dataclasses.dataclass
class _Start:
    """Where a run's curves began, and what has come since."""

    step: int
    has_advanced: bool = False
    repeats: int = 0


class Collisions:
    """Gives an extra config entry to runs that would otherwise be mixed in one log.

    That shows only in the background, and maybe hours before the caller can hear of it. `curves`
    stands for the keys of a report, since reports of other keys may well have the same steps.
    """

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._starts: dict[Hashable, _Start] = {}
        self._first_devices: dict[Hashable, tuple[int, int]] = {}  # with the step of each
        self._strays: set[Hashable] = set()
        self._has_collided = self._has_repeated = False

    def set_apart(self, identity: Identity, place: str, number: int) -> Identity:
        """The identity of a run that collides with another, of which the caller gets an error."""
        if not self._has_collided:
            self._has_collided = True
            error = collision(identity)
            self._failures.keep(error)
            self._failures.warn(f"{error} For now, the config entry {place!r} keeps them apart.")
        return identity.with_entry(place, number)

    def on_device(self, curves: Hashable, identity: Identity, step: int, device: int) -> Identity:
        """The identity, set apart if another device began the same curves at the same step."""
        key = curves, identity.id
        first_step, first_device = self._first_devices.setdefault(key, (step, device))
        if step == first_step and device != first_device:
            self._strays.add((key, device))
        is_stray = (key, device) in self._strays
        return self.set_apart(identity, "device", device) if is_stray else identity

    def in_call(self, curves: Hashable, identity: Identity, step: int) -> Identity:
        """The identity, set apart once its curves start again, as `lax.map`'s next batch does."""
        key = curves, identity.id
        start = self._starts.get(key)
        if start is None:
            start = self._starts[key] = _Start(step)
        elif step > start.step:
            start.has_advanced = True
        elif identity.is_numbered or start.has_advanced:
            start.step, start.has_advanced, start.repeats = step, False, start.repeats + 1
            if not self._has_repeated:
                self._has_repeated = True
                self._failures.warn(
                    f"The run with run={identity.run!r} and config={identity.config} reports step "
                    f"{step} again, so what follows is another run, with the config entry "
                    "'repeat'. Seeds are numbered afresh in each call, and in each batch of "
                    "lax.map. To name them yourself, pass config={'seed': seed}."
                )
        return identity.with_entry("repeat", start.repeats) if start.repeats else identity
