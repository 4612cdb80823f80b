"""Notices streams that would mix several runs, which shows only once they are running."""

from collections.abc import Hashable

from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.seeds import Identity, collision
from jaxmetrics.results.record import Record, run_id


class StreamChecks:
    """Remembers where each run's curves began: at which step, and on which device."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._first_seen: dict[Hashable, tuple[int, int]] = {}  # step and device
        self._strays: set[Hashable] = set()
        self._advanced: set[Hashable] = set()
        self._has_collided = self._has_restarted = False

    def set_apart(self, identity: Identity, place: str, number: int) -> Identity:
        """Keeps an error for the caller. Hours may pass until it is raised, so the data stays."""
        if not self._has_collided:
            self._has_collided = True
            error = collision(identity)
            self._failures.keep(error)
            self._failures.warn(f"{error} For now, the config entry {place!r} keeps them apart.")
        return identity[0], identity[1] | {place: number}

    def on_device(self, curves: Hashable, identity: Identity, step: int, device: int) -> Identity:
        """The identity, set apart if another device began the same curves at the same step."""
        key = curves, run_id(*identity)
        first_step, first_device = self._first_seen.setdefault((key, "device"), (step, device))
        if step == first_step and device != first_device:
            self._strays.add((key, device))
        is_stray = (key, device) in self._strays
        return self.set_apart(identity, "device", device) if is_stray else identity

    def check_order(self, curves: Hashable, record: Record, numbered: bool) -> None:
        """Warns if a run's curves start again, as those of `lax.map`'s next batch do."""
        key = curves, run_id(record.run, record.run_config)
        if key not in self._first_seen:
            self._first_seen[key] = record.step, 0
        elif record.step > self._first_seen[key][0]:
            self._advanced.add(key)
        elif (numbered or key in self._advanced) and not self._has_restarted:
            self._has_restarted = True
            self._failures.warn(
                f"The run with run={record.run!r} and config={record.run_config} streams step "
                f"{record.step} again, so its curves may mix several runs. Seeds are numbered "
                "afresh in each call, and in each batch of lax.map. Pass config={'seed': seed}."
            )
