"""All the task metrics in one state, so that one compiled update serves them all."""

import jax
import numpy as np

import jaxmetrics as jm
from jaxmetrics.core import keys
from tests.stats.tasks.cases import CASES

DECLARATION = {name: {"m": case.metric} for name, case in CASES.items()}


@jax.jit
def update(metrics, values, mask=None):
    return metrics.update(values, mask=mask)


def samples(seed, size):
    rng = np.random.default_rng(seed)
    pairs = {name: case.sample(rng, (size,)) for name, case in CASES.items()}
    return {name: {"x": x, "y": y} for name, (x, y) in pairs.items()}


def expected(values, valid, *weights):
    def answer(name):
        x, y = values[name]["x"], values[name]["y"]
        return CASES[name].reference((x.astype(np.float64), y), valid, *weights)

    return {name: {"m": answer(name)} for name in values}


def assert_close(results, wanted, rtol=2e-6, atol=2e-7):
    found, wanted = keys.flatten(results), keys.flatten(wanted)
    assert sorted(found) == sorted(wanted)
    for key, value in wanted.items():
        np.testing.assert_allclose(found[key], value, rtol, atol, err_msg=key)


def scored(metric, outputs, truth, weights=None):
    """The results, under "m", after one batch."""
    values = {"x": outputs, "y": truth}
    values = values if weights is None else jm.Weighted(values, weights)
    return jm.summarize(jm.Metrics({"m": metric}).update(values))
