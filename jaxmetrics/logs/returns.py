"""Turns rewards and done flags into the returns of finished episodes."""

import math
from typing import Any

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.track import MOST_ELEMENTS, MOST_ENTRIES
from jaxmetrics.host.logged.values import Deferred, as_float64, capture_numbers
from jaxmetrics.logs.meters import Meter


class Returns(Meter):
    """Feeds another meter at each step that ends episodes."""

    def __init__(self, inner: Meter) -> None:
        super().__init__(inner.key, inner.lifetime)
        self._inner = inner
        self._steps: list[Any] = []
        self._shape: tuple[int, ...] | None = None
        self._carry = np.zeros((2, 1))  # each environment's running sum, and its finite steps
        self._skipped = 0

    def capture(self, value: Any) -> Any:
        step = [capture_numbers(self.key, side) for side in value]
        reward, done = (side.array.shape if isinstance(side, Deferred) else () for side in step)
        if reward != done or self._shape not in (None, reward):
            earlier = "" if self._shape is None else f", after steps of shape {self._shape}"
            raise ValueError(
                f"Key {self.key!r} got a reward of shape {reward} and a done flag of shape {done}"
                f"{earlier}. Give both one element for each environment, at every step."
            )
        return reward, step

    def add(self, entry: Any) -> None:
        self.fed, self._shape = True, entry[0]
        self._steps.append(entry[1])
        count = len(self._steps)
        if count >= MOST_ENTRIES or count * math.prod(entry[0]) > MOST_ELEMENTS:
            self._fold(count // 2)  # a device may still be computing the newest

    def report(self, into: HostResults) -> None:
        self._fold(len(self._steps))
        self._inner.report(into)
        if self._skipped:
            name = keys.join(keys.NONFINITE, self.key)
            into.values[name] = into.values.get(name, 0) + self._skipped

    def reset(self) -> None:
        self._fold(len(self._steps))
        self._inner.reset()
        self._skipped = 0
        self.fed &= self.lifetime

    def _fold(self, count: int) -> None:
        if not count:
            return
        taken, self._steps = self._steps[:count], self._steps[count:]
        steps = np.array([[as_float64(side) for side in step] for step in taken])
        reward, done = steps.reshape(count, 2, -1).swapaxes(0, 1)
        done, finite = done != 0, np.isfinite(reward)
        envs = np.broadcast_to(np.arange(done.shape[1]), done.shape)
        episode = np.cumsum(done, axis=0) - done

        sums = np.zeros((2, count + 1, done.shape[1]))
        sums[:, 0] = self._carry
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(sums[0], (episode, envs), np.where(finite, reward, 0))
        np.add.at(sums[1], (episode, envs), finite)
        self._carry = sums[:, done.sum(axis=0), envs[0]]
        self._skipped += int(np.count_nonzero(~finite))

        returns, finite_steps = sums[:, episode, envs]
        ended = done & (finite_steps > 0)
        for step in np.flatnonzero(ended.any(axis=1)):
            self._inner.add(Deferred(returns[step, ended[step]]))
