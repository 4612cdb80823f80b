"""Every pass over an array, in the form that suits each back end.

A float32 sum of millions of values loses digits, and a 32-bit count overflows. So CPUs and GPUs add
in 64 bits, which they have even where JAX's x64 mode is off, and TPUs in two words. No form
flattens a sharded array, and none stores a copy of one to sum it.

`operands` says what can be asked for, and `passes` hands that to `cpu`, `gpu` or `tpu`. The first
two share `wide`, the 64-bit pass, and `scatters`, which reduces by group. An array of a few
elements takes `tpu`'s form on every back end.
"""

from jaxmetrics.core.reductions.gpu import side_by_side
from jaxmetrics.core.reductions.operands import Operands
from jaxmetrics.core.reductions.passes import exact_sum, in_range, reduce_elementwise, reduce_groups

__all__ = [
    "Operands",
    "exact_sum",
    "in_range",
    "reduce_elementwise",
    "reduce_groups",
    "side_by_side",
]
