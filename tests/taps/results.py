"""The shortest way from a function with taps to its results."""

import jax

import jaxmetrics as jm
from jaxmetrics.taps.tracing import jaxprs


def collected(f, *args, metrics=None, **options):
    """The result of `f`, and the summary of its taps."""
    result, metrics = jax.jit(jm.collect(f, **options))(metrics or jm.Metrics(), *args)
    return result, jm.summarize(metrics)


def results(f, *args, **options):
    return collected(f, *args, **options)[1]


def uncollected(f, *args):
    """The result without `collect`. CI also sets JAX's upgrade flags, under which it may raise."""
    with jaxprs.without_upgrades():
        return jax.jit(f)(*args)
