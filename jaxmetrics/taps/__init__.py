"""Logging from any depth of a JAX program, without passing a state around.

`tap` leaves a primitive in the jaxpr. `collect` traces the user's function, and then runs that
jaxpr again with a `Metrics` state carried to every tap. The hard part is that `grad`, `vmap` and
`remat` have already transformed the jaxpr by then, and would have moved or repeated its taps.

| Read | For |
|---|---|
| `calls`, `scopes`, `models/` | the public calls that leave something in a jaxpr |
| `primitives`, `taps` | what they leave there |
| `meshes` | which devices count a value |
| `collection`, then `tracing/` | `collect` |
"""

from jaxmetrics.taps.calls import tap, tap_grad
from jaxmetrics.taps.collection import collect
from jaxmetrics.taps.models.instrumentation import instrument
from jaxmetrics.taps.models.optimizers import watch
from jaxmetrics.taps.scopes import scope

__all__ = ["collect", "instrument", "scope", "tap", "tap_grad", "watch"]
