import functools
import importlib
import math
import pydoc_data.topics
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxmetrics as jm


def test_it_learns_counts_right_and_gathers_no_gradient(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("language_model")
    mesh, data = (
        example.make_mesh(),
        example.batches(Path(pydoc_data.topics.__file__).read_bytes(), 4),
    )
    graph, state = example.start(mesh)
    step, metrics = example.logged_step(mesh, graph, state, next(data))
    program = step.lower(metrics, state, next(data)).compile()
    logits_of = jax.jit(functools.partial(example.logits_of, graph))

    intervals = []
    for _ in range(2):
        metrics, losses, ranks = metrics.reset(), [], []
        for batch in (next(data) for _ in range(6)):
            for tokens in batch:
                is_real = tokens[:, 1:] != example.PADDING
                logits = np.asarray(logits_of(jax.device_get(state[0]), tokens), "f8")[is_real]
                at = np.arange(len(logits)), tokens[:, 1:][is_real]
                losses += list(-log_softmax(logits, axis=1)[at])
                ranks += list((logits > logits[at][:, None]).sum(axis=1))
            state, metrics = jax.block_until_ready(program(metrics, state, batch))
        intervals.append(results := jm.summarize(metrics))
        # The model rounds to bfloat16 at other points when it is compiled without its gradient.
        assert results["loss"] == pytest.approx(np.mean(losses), rel=1e-3)
        assert results["perplexity"] == pytest.approx(math.exp(results["loss"]), rel=1e-5)
        assert results["top5"] == pytest.approx(np.mean(np.array(ranks) < 5), abs=0.01)
    assert intervals[1]["loss"] < intervals[0]["loss"] - 0.5
    size = state[0]["head"]["kernel"].size
    assert results["grad"]["head"]["kernel"]["count"] == 6 * size
    assert results["grad_histogram"]["head"]["kernel"].sum() == 6 * size
    assert results["optimizer"]["grad_norm"]["blocks"] > 0
    assert all(0 <= share < 1 for share in results["dead_units"].values())
    assert all(rms > 0 for rms in results["activation_rms"].values())

    collective = r"= (.*?) (?:all-\w+|collective-permute)[\w-]*\(.*jit\((?:advance|measure)\)"
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(collective, program.as_text())))
    largest = max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    assert largest < min(leaf.size for leaf in jax.tree.leaves(state[0])) / mesh.size
