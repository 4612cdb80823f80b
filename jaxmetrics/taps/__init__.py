"""Logging from any depth of a JAX program, without passing a state around.

`tap` leaves a primitive in the jaxpr. `collect` traces the user's function, and then runs that
jaxpr again with a `Metrics` state carried to every tap. The hard part is that `grad`, `vmap` and
`remat` have already transformed the jaxpr by then, and would have moved or repeated its taps.

| Read | For |
|---|---|
| `calls`, `gradients`, `scopes`, `optimizers` | the public calls that leave something in a jaxpr |
| `primitives`, `taps` | what they leave there |
| `collection`, `collector` | `collect`, and what it does at each tap |
| `guards`, `custom_rules`, `opaque` | how taps survive JAX's transformations |
| `search`, `edits` | finding the taps of a jaxpr, and dropping or renaming them |
| `interpreter`, `control_flow`, `derivatives`, `meshes` | carrying values to the taps of a jaxpr |
| `jaxprs`, `self_check` | what differs between versions of JAX |
"""

from jaxmetrics.taps.calls import tap, tap_grad
from jaxmetrics.taps.collection import collect
from jaxmetrics.taps.models.instrumentation import instrument
from jaxmetrics.taps.models.optimizers import watch
from jaxmetrics.taps.scopes import scope

__all__ = ["collect", "instrument", "scope", "tap", "tap_grad", "watch"]
