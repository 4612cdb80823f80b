import functools
import importlib
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxmetrics as jm


@pytest.mark.end_to_end
def test_it_learns_counts_right_and_gathers_no_gradient(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("language_model")
    size = example.SIZES["small"]._replace(width=64, batch=4)
    mesh, data = example.make_mesh(), example.batches(example.default_text()[:200], size)
    graph, state = example.start(mesh, size)
    step = example.logged_step(mesh, graph, state, locate=True)
    metrics = example.empty_metrics(mesh, step, state, next(data))
    program = step.lower(metrics, state, next(data)).compile()
    logits_of = jax.jit(functools.partial(example.logits_of, graph))

    intervals = []
    for _ in range(2):
        metrics, losses, ranks, passages = metrics.reset(), [], [], []
        for batch in (next(data) for _ in range(6)):
            for tokens in batch.tokens:
                is_real = tokens[:, 1:] != example.PADDING
                logits = np.asarray(logits_of(jax.device_get(state[0]), tokens), "f8")[is_real]
                at = np.arange(len(logits)), tokens[:, 1:][is_real]
                losses += list(each := -log_softmax(logits, axis=1)[at])
                ranks += list((-logits).argsort(stable=True).argsort()[at])  # bfloat16 has ties
                passages += map(np.mean, np.split(each, is_real.sum(axis=1).cumsum()[:-1]))
            state, metrics = jax.block_until_ready(program(metrics, state, batch))
        intervals.append(results := jm.summarize(metrics))
        # The model rounds to bfloat16 at other points when it is compiled without its gradient.
        assert results["loss"] == pytest.approx(np.mean(losses), rel=1e-3)
        assert results["perplexity"] == pytest.approx(math.exp(results["loss"]), rel=1e-5)
        assert results["top5"] == pytest.approx(np.mean(np.array(ranks) < 5), abs=0.01)
        assert results["hardest"]["loss"] == pytest.approx(sorted(passages)[:-4:-1], rel=1e-2)
    assert intervals[1]["loss"] < intervals[0]["loss"] - 0.5
    elements = state[0]["tokens"]["embedding"].size
    assert results["grad"]["tokens"]["embedding"]["count"] == 6 * elements
    assert results["grad_histogram"]["tokens"]["embedding"].sum() == 6 * elements
    for sizes in results["model"]["blocks"].values():
        assert ((sizes["rms"] > 0) & (sizes["rms"] < sizes["max_abs"])).tolist() == [True] * 12
    assert set(results["model"]["blocks"]) == {"output", "output_grad"}
    assert (results["optimizer"]["grad_norm"]["blocks"]["min"] > 0).tolist() == [True] * 12
    assert "_first_nonfinite" not in results

    collective = r"= (.*?) (?:all-\w+|collective-permute)[\w-]*\(.*jit\((?:advance|measure)\)"
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(collective, program.as_text())))
    sizes = {math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes}
    smallest_shard = min(leaf.size for leaf in jax.tree.leaves(state[0])) / mesh.size
    assert max(sizes, default=0) < smallest_shard

    state[0]["blocks"]["up"]["kernel"] = state[0]["blocks"]["up"]["kernel"].at[7].set(np.nan)
    _, metrics = program(metrics, state, next(data))
    place = jm.summarize(metrics)["_first_nonfinite"]
    assert place == {"key": "model/blocks/output", "call": 12, "loop": [0, 7]}
