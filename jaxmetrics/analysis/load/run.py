"""One run as the rest of `analysis` sees it, and how names are listed for people."""

import dataclasses
import functools
import time
from collections.abc import Hashable, Iterable

import numpy as np

from jaxmetrics.results.diagnosis.rules import Finding
from jaxmetrics.results.diagnosis.run import Diagnosis, nonfinite_finding
from jaxmetrics.results.record import SEED
from jaxmetrics.runs.finding import Source
from jaxmetrics.runs.logs import Curve, Log, empty_log, first_nonfinite

NO_POINTS: Curve = np.empty(0, np.int64), np.empty(0)
JOB_SEED = "job_seed"  # the config entry for a job's seed, where each of its runs has its own too


@dataclasses.dataclass(frozen=True)
class LoadedRun:
    """One run, whose curves are sorted by step.

    Attributes:
        name: Its path from the folder that the user gave.
        experiment: That name without the seed and the config.
        config: Its job's config and its own, joined. Every value is hashable.
        own_entries: The names in `config` that tell it from the other runs of its job.
        log: Its numbers. The log is empty until the run has been read.
        source: Its files. A run that was taken from a frame has none.
        error: Why it could not be read, if it could not.
        read_at: When its log was read, in Unix seconds.
    """

    name: str
    experiment: str
    config: dict[str, Hashable]
    own_entries: frozenset[str]
    log: Log = dataclasses.field(default_factory=empty_log)
    source: Source | None = None
    error: Exception | None = None
    read_at: float = dataclasses.field(default_factory=time.time)

    @functools.cached_property
    def seeds(self) -> frozenset[tuple[str, Hashable]]:
        """The entries of its config that are seeds."""
        return frozenset((name.lower(), x) for name, x in self.config.items() if is_seed(name))

    @property
    def settings(self) -> frozenset[str]:
        """Its own entries, apart from the seeds."""
        return frozenset(name for name in self.own_entries if not is_seed(name))

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """What went wrong in it, earliest first."""
        found = Diagnosis().add_curves(self.log.curves)
        if nonfinite := first_nonfinite(self.log.curves):
            place = dict(self.log.first_nonfinite).get(nonfinite.step)
            found.append(nonfinite_finding(*nonfinite, place, self.log.curves))
        return sorted(found, key=lambda finding: finding.step)

    @property
    def last_step(self) -> int:
        """The step of its last record of any key."""
        steps = self.log.times[0]
        return int(steps[-1]) if steps.size else 0


def is_seed(entry: str) -> bool:
    """Whether a config entry is a seed, in any case."""
    return entry.lower() in (SEED, JOB_SEED)


def first_few(items: Iterable[str], most: int = 3) -> str:
    """A list for a message, such as `a, b, c and 5 more`."""
    listed = list(items)
    if len(listed) > most:
        listed[most:] = [f"{len(listed) - most:,} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def named(runs: Iterable[LoadedRun]) -> str:
    """The names of the first few runs, for a note or a warning."""
    return first_few(repr(run.name) for run in runs)


def hashable(value: object) -> Hashable:
    """A config value that runs can be grouped by."""
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(hashable, value))
    value = value.item() if isinstance(value, np.generic) else value
    return "nan" if isinstance(value, float) and value != value else value
