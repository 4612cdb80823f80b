"""The program that stored `released-ae43c69.tar.xz`, with the defaults of that time spelt out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmetrics as jm

ENVS = 4


def declared():
    """One of every metric."""
    of_x = {
        "sum": jm.Sum(),
        "min": jm.Min(),
        "max": jm.Max(),
        "last": jm.Last(),
        "summary": jm.Summary(),
        "ema": jm.Ema(0.2),
        "window": jm.Window(6),
        "series": jm.Window(3, reduce=None, lifetime=False),
        "quantiles": jm.Quantiles(),
        "histogram": jm.Histogram((-1, 0, 2)),
    }
    metrics = {name: jm.From("x", metric) for name, metric in of_x.items()} | {
        "x": jm.Mean(),
        "n": jm.Replicated(jm.Counter()),
        "ratio": jm.Ratio("x", "code", transform=abs),
        "cell": jm.Heatmap((2, 3)),
        "code": jm.Categories(("a", "b", "c")),
    }
    return metrics | {
        "accuracy": jm.Accuracy("logits", "code", top_k=2),
        "classes": jm.Classification("logits", "code", ("a", "b", "c")),
        "auc": jm.Auc("x", "flag", from_logits=True),
        "calibration": jm.Calibration("logits", "code", from_logits=True, bins=4),
        "regression": jm.Regression("x", "code"),
        "by_name": jm.By("code", jm.From("x", jm.Mean()), ("a", "b", "c")),
        "by_number": jm.By("code", jm.From("x", jm.Summary()), 5),
        "size": jm.Derived(abs, "x"),
    }


def values(seed):
    rng = np.random.default_rng(seed)
    x, logits = rng.normal(size=12).astype(np.float32), rng.normal(size=(12, 3)).astype(np.float32)
    x[2], cell = np.nan, rng.integers(3, size=(12, 2))
    given = {"x": x, "n": 2**30, "cell": cell, "code": cell[:, 0]}
    return given | {"logits": logits, "flag": cell[:, 1] > 0}


class Walk:
    """An environment whose episodes last two steps."""

    def reset(self, key):
        return 0.0, jnp.int32(0)

    def step(self, key, time, action):
        return 0.0, time + 1, action, time % 2 == 1, {}


def tracked():
    return jm.episodes.Tracked(Walk(), gamma=0.5, over=jm.Window(100))


def play(env, state, actions):
    return jax.vmap(env.step, (None, 0, 0))(None, state, actions)[1]


@jax.jit
def advance(state, given):
    """One step that logs to every metric, and to the keys of `watch` and `Tracked`."""

    def train(env_state):
        weights = {"dense": given["logits"], "head": {"bias": given["logits"][0]}}
        optimizer = jm.watch(optax.sgd(0.1), depth=1, histograms=True)
        optimizer.update(jax.tree.map(jnp.sin, weights), optimizer.init(weights), weights)
        return play(tracked(), env_state, given["logits"][:ENVS, 0])

    env_state, metrics = jm.collect(train)(state["metrics"].update(given), state["env"])
    return {"metrics": metrics, "env": env_state}


def start():
    env_state = jax.vmap(tracked().reset)(np.arange(ENVS))[1]
    state = {"metrics": jm.Metrics(declared()), "env": env_state}
    return state | {
        "metrics": state["metrics"].declare(advance.eval_shape(state, values(0))["metrics"])
    }
