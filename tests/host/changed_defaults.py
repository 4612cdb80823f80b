"""A program that uses each default that changed in version 0.2.0, and stores its state.

`tests/data/formats/defaults-0.1.0.tar.xz` holds what it stored when version 0.1.0 ran it:

    python changed_defaults.py FOLDER
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import jaxmetrics as jm

ENVS = 4
PARAMS = {"params": {"body": np.array([3.0, 4.0], np.float32), "head": np.ones(1, np.float32)}}


class Walk:
    """An environment whose episodes last two steps."""

    def reset(self, key):
        return 0.0, jnp.int32(0)

    def step(self, key, time, action):
        return 0.0, time + 1, action, time % 2 == 1, {}


def evaluation():
    return jm.Episodes(ENVS, autoreset="same_step", limit=1, gamma=0.5, info={"cost@max": 0.0})


def same_metrics(metrics=None):
    """Feeds the metrics that are now fed or read in another way, but are stored as they were."""
    declaration = {
        "top1": jm.Accuracy("scores", "labels"),
        "shared": jm.Accuracy("scores", "labels", ties="share"),
        "first": jm.Accuracy("scores", "labels", top_k=2, ties="first"),
        "yes_or_no": jm.Classification("guess", "labels", 2),
        "ratio": jm.Ratio("x", "labels"),
        "worst": jm.Top("x", 2, keep="labels"),
        "tokens": jm.Counter(),
        "eval": evaluation().metrics(),
    }
    if metrics is None:
        return jm.Metrics(declaration)
    x = jnp.arange(ENVS, dtype=float)
    _, finished = evaluation().step(x, jnp.ones(ENVS), info={"cost": x})
    values = {
        "scores": jnp.zeros((ENVS, 4)),
        "labels": jnp.array([0, 0, 0, 1]),
        "guess": jnp.zeros(ENVS, int),
        "x": jm.Masked(x, x > 0),
        "tokens": jnp.full(ENVS, 2**30),
    }
    return metrics.update(values | {"eval": finished})


def tracked(**options):
    env = jm.episodes.Tracked(Walk(), **options)
    state = jax.vmap(env.reset)(jnp.arange(ENVS))[1]
    for _ in range(2):
        state = jax.vmap(env.step, (None, 0, 0))(None, state, jnp.arange(ENVS, dtype=float))[1]


def gradient(**options):
    jax.grad(lambda x: (jm.tap_grad("gradient", x, **options) ** 2).sum())(jnp.array([1.0, -2.0]))


def watched(**options):
    optimizer = jm.watch(optax.sgd(0.5), **options)
    optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)


def accumulated():
    params = PARAMS["params"]
    optimizer = jm.watch(optax.MultiSteps(optax.sgd(0.5), 2))
    state = optimizer.init(params)
    for _ in range(2):
        _, state = optimizer.update(params, state, params)


def collected(function, metrics, **options):
    return jm.collect(lambda: function(**options))(metrics)[1]


def store(folder):
    states = {
        function.__name__: collected(function, jm.Metrics())
        for function in (tracked, gradient, watched, accumulated)
    }
    states["same_metrics"] = same_metrics(same_metrics())
    results = {}
    for name, metrics in states.items():
        jm.save(folder / f"{name}.npz", metrics)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(metrics))
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(metrics))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{name}.orbax", {"metrics": metrics})
        flat = jm.Record(0, jm.summarize(metrics)).flat()
        results[name] = {key: np.asarray(value).tolist() for key, value in flat.items()}
    (folder / "results.json").write_text(json.dumps(results))

    x = jnp.arange(ENVS, dtype=float)
    episodes, finished = evaluation().step(x, x < 2, info={"cost": x})
    halfway = {"episodes": episodes, "metrics": jm.Metrics(episodes.metrics()).update(finished)}
    (folder / "halfway.pkl").write_bytes(pickle.dumps(halfway))
    (folder / "halfway.msgpack").write_bytes(serialization.to_bytes(halfway))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "halfway.orbax", halfway)


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
