import jax
import numpy as np

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten


def tapped(f, *args):
    """The shape of each key's result, without compiling anything."""
    state = jax.eval_shape(jm.collect(f), jm.Metrics(), *args)[1]
    empty = flatten(jm.summarize(jm.Metrics().declare(state)))
    return {key.removeprefix("model/"): np.shape(x) for key, x in empty.items()}
