"""Means and task metrics that go wrong in float32 or int32, in each library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import metrax
import numpy as np
import timing
from peers import LIBRARIES, Means
from scipy.special import expit
from sklearn import metrics as sk

import jaxmetrics as jm


def mean_after(means: Means, times: int, values: Any, mask: Any = None) -> str:
    def feed(state: Any, values: Any) -> Any:
        return jax.lax.fori_loop(0, times, lambda _, s: means.update(s, {"x": values}, mask), state)

    return f"{float(means.readers[0](jax.jit(feed)(means.init(), values))['x']):.7g}"


def show_means() -> None:
    probes = {
        "0.1 logged 3e7 times (0.1)": (30_000_000, jnp.full(1, 0.1)),
        "2^31 + 2^20 ones (1)": (2**11 + 1, jnp.ones(2**20)),
        "[1, 3, NaN], the NaN masked (2)": (1, jnp.array([1, 3, jnp.nan]), jnp.arange(3) < 2),
        "the same, by a mask of floats (2)": (
            1,
            jnp.array([1, 3, jnp.nan]),
            jnp.array([1.0, 1, 0]),
        ),
        "no data (NaN)": (0, jnp.ones(1)),
    }
    libraries = {name: make(["x"]) for name, make in LIBRARIES.items() if name != "dict"}
    rows = [
        [name, *(mean_after(means, *probe) for means in libraries.values())]
        for name, probe in probes.items()
    ]
    timing.show("Accuracy", ["Mean of (truth)", *libraries], rows)


class Score(NamedTuple):
    metric: jm.Metric
    part: str
    rival: Any
    reference: Any


R2 = Score(jm.Regression("x", "y"), "r2", metrax.RSQUARED, sk.r2_score)
MSE = Score(jm.Regression("x", "y"), "mse", metrax.MSE, sk.mean_squared_error)
AUC = Score(jm.Auc("x", "y", from_logits=False), "roc", metrax.AUCROC, sk.roc_auc_score)


def scores_of(score: Score, outputs: jax.Array, truth: jax.Array, batches: int = 1) -> list[float]:
    """scikit-learn's, ours and metrax's, of so many copies of a batch whose NaNs are masked."""

    @jax.jit
    def repeated(state: Any) -> Any:
        return jax.lax.fori_loop(1, batches, lambda _, total: total.merge(state), state)

    is_real = ~jnp.isnan(outputs)
    ours = jm.Metrics({"m": score.metric}).update({"x": outputs, "y": truth}, mask=is_real)
    weights = None if is_real.all() else is_real.astype(float)  # which metrax has for a mask
    theirs = score.rival.from_model_output(outputs, truth, weights)
    return [
        score.reference(*(np.asarray(x[is_real], np.float64) for x in (truth, outputs))),
        jm.summarize(repeated(ours))["m"][score.part],
        float(repeated(theirs).compute()),
    ]


def show_task_metrics() -> None:
    random, size = np.random.default_rng(0), 100_000
    targets = random.normal(size=size)
    fit = jnp.array([targets + random.normal(0, 0.5, size), targets])
    labels = random.integers(2, size=size)
    logits = random.normal(size=size) + 1.65 * (labels - 0.5)
    padded = fit.at[0, -1].set(jnp.nan)
    probes = {
        "R², targets offset by 1e4": (R2, *(fit + 1e4)),
        "R², bfloat16, 1,000 batches": (R2, *fit[:, :1000].astype(jnp.bfloat16), 1000),
        "R², a masked NaN": (R2, *padded),
        "MSE, a masked NaN": (MSE, *padded),
        "AUC of 6e9 examples": (AUC, jnp.array(expit(logits)), jnp.array(labels), 60_000),
        "AUC, probabilities near 1e-4": (AUC, jnp.array(expit(logits / 2 - 9)), jnp.array(labels)),
    }
    rows = [[name, *(f"{x:.4f}" for x in scores_of(*probe))] for name, probe in probes.items()]
    timing.show("Accuracy of task metrics", ["Score", "scikit-learn", "jaxmetrics", "metrax"], rows)


def main() -> None:
    show_means()
    show_task_metrics()
