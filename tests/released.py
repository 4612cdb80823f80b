"""The states behind the `released-*` samples. Commit 311454d wrote those by running this file."""

import dataclasses
import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxmetrics as jm

ENVS, TICKS = 6, 9


@dataclasses.dataclass(frozen=True)
class Energy(jm.Metric):
    """A user's metric, whose settings have names that later releases gave a meaning."""

    sources: str = "sun"
    prepare: int = 2

    def init(self):
        return {"sum": jnp.zeros(()), "powers": jnp.zeros(2)}

    def update(self, state, batch):
        powers = jnp.stack([batch.values.sum(), (batch.values**self.prepare).sum()])
        return {"sum": state["sum"] + batch.weights.sum(), "powers": state["powers"] + powers}

    def merge(self, a, b):
        return jax.tree.map(jnp.add, a, b)

    def compute(self, state):
        return state["powers"][1] / state["sum"]


def declared():
    of_x = {
        "sum": jm.Sum(),
        "mean": jm.Mean(),
        "min": jm.Min(),
        "max": jm.Max(),
        "last": jm.Last(),
        "summary": jm.Summary(ddof=1),
        "ema": jm.Ema(0.2),
        "window": jm.Window(20, reduce=("mean", "last")),
        "series": jm.Window(4, reduce=None, lifetime=False),
        "vector": jm.Mean(shape=(ENVS,)),
        "quantiles": jm.Quantiles(),
        "histogram": jm.Histogram((-1, 0, 2)),
    }
    return {name: jm.From("x", metric) for name, metric in of_x.items()} | {
        "x": jm.Mean(),
        "n": jm.Counter(),
        "copies": jm.Replicated(jm.From("n", jm.Counter())),
        "ratio": jm.Ratio("x", "code", transform=abs),
        "cell": jm.Heatmap((2, 3)),
        "code": jm.Categories(("a", "b", "c")),
    }


def start():
    info = {"cost": 0.0, "speed@step": 0.0, "height@max": np.zeros(2)}
    episodes = jm.Episodes(ENVS, autoreset="next_step", gamma=0.9, info=info, limit=50)
    mine = {"energy": jm.From("x", Energy()), "episode": episodes.metrics(jm.Window(5))}
    return {"metrics": jm.Metrics(declared() | mine), "episodes": episodes}


def values(seed):
    rng, shape = np.random.default_rng(seed), (TICKS, ENVS)
    x = rng.normal(size=shape).astype(np.float32)
    x[2, 3] = np.nan
    cell = rng.integers(3, size=(*shape, 2))
    return {"x": x, "n": rng.integers(2**30, size=shape), "cell": cell, "code": cell[..., 0]}


@jax.jit
def advance(state, given):
    x = jnp.nan_to_num(given["x"])
    info = {"cost": x, "speed": 2 * x, "height": jnp.stack([x, -x], axis=-1)}
    episodes, finished = state["episodes"].rollout(x, x > 0.8, info=info)
    return {"metrics": state["metrics"].extend(given | {"episode": finished}), "episodes": episodes}


def flat(results):
    return {key: np.asarray(x).tolist() for key, x in jm.Record(0, results).flat().items()}


def logged(logger, seed):
    logger.log_metrics(jax.jit(jm.Metrics.extend)(jm.Metrics(declared()), values(seed)))
    return logger


def write(folder):
    state, logger = advance(start(), values(0)), logged(jm.MetricsLogger(), 0)
    (folder / "released-states.msgpack").write_bytes(serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "released-states-orbax", state)
    (folder / "released-device-logger.pkl").write_bytes(pickle.dumps(logger))
    (folder / "released-device-logger.json").write_text(json.dumps(logger.get_state()))
    plain = jm.Metrics(declared()).extend(values(0))
    (folder / "released-metrics.pkl").write_bytes(pickle.dumps(plain))
    results = {
        "states": flat(jm.summarize(advance(state, values(1))["metrics"])),
        "logger": flat(logged(logger, 1).reduce()),
        "metrics": flat(jm.summarize(plain.extend(values(1)))),
    }
    (folder / "released-results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
