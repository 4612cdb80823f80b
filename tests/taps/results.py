"""The shortest way from a function with taps to its results."""

import jax

import jaxmetrics as jm


def collected(f, *args, metrics=None, **options):
    """The result of `f`, and the summary of its taps."""
    result, metrics = jax.jit(jm.collect(f, **options))(metrics or jm.Metrics(), *args)
    return result, jm.summarize(metrics)


def results(f, *args, **options):
    return collected(f, *args, **options)[1]


def uncollected(f, *args):
    return jax.jit(f)(*args)
