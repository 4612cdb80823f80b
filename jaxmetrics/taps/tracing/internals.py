"""All that `collect` takes from the private modules of other libraries.

Private modules are imported only here. The package also relies on the following, and `self_check`
shows whether a version that has not been tested still behaves so.

- JAX's names and parameters of calls, loops and collectives: `control_flow`, `placements`.
- Their `bind_with_trace`, the partial evaluation of `while`, and `ad.linearize`: `guards`.
- The flat form of the rules of a custom derivative: `custom_rules`, `derivatives`.
- The names of JAX's effects: `taps_alone`.
- The trial run of linen's `scan`, and the file and last `select` of equinox's loops: `guards`.
- Where linen and Haiku count names and random keys: `model_state`.

Outside this package, `watch` reads the inner update of `optax.MultiSteps`, and `instrument` the
prefix of Haiku's lifted modules.
"""

from flax.core import axes_scan
from jax._src import config
from jax._src.hijax import call_hi_primitive_p
from jax._src.interpreters import ad
from jax._src.shard_map import shard_map_p

__all__ = ["ad", "axes_scan", "call_hi_primitive_p", "config", "shard_map_p"]
