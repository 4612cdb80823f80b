"""Times a block of host code that starts work on a device."""

import time

import jax

from jaxmetrics.core.exact import Tree


class Timer:
    """What `Reporter.time` gives its block.

    Attributes:
        seconds: How long the block took, once it has ended.
    """

    def __init__(self) -> None:
        self.seconds = float("nan")
        self._start = time.perf_counter()

    def wait(self, value: Tree) -> Tree:
        """Returns a pytree once its arrays are ready, so that the block includes their work."""
        return jax.block_until_ready(value)

    def _stop(self) -> None:
        self.seconds = time.perf_counter() - self._start
