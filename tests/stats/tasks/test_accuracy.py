import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.stats.tasks import ranking
from jaxmetrics.stats.tasks.ranking import chance_in_top, rank_of, top_class
from tests.core.forms import forms_of
from tests.stats.tasks.cases import accuracy
from tests.stats.tasks.together import scored, update


@pytest.mark.parametrize(
    ("dtype", "classes"), [(np.float32, 4), (jnp.bfloat16, 5), (np.float16, 2), (np.float32, 16)]
)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_ranks_follow_a_stable_sort_through_ties_zeros_and_infinities(platform, dtype, classes):
    rng = np.random.default_rng(0)
    choices = np.array([-np.inf, -2, -0.0, 0.0, 0.5, 3] * classes + [np.inf, np.nan, -np.nan])
    scores, labels = rng.choice(choices, (3000, classes)), rng.integers(classes, size=3000)
    scores[0] = -np.inf

    @jax.jit
    def every_form(x, y):
        return rank_of(x, y, True), rank_of(x, y, False), top_class(x), chance_in_top(x, y)

    with forms_of(platform):
        first, shared, top, chance = jax.device_get(every_form(scores.astype(dtype), labels))
    wanted = np.isfinite(scores.max(axis=-1))
    for is_usable in (first.is_usable, shared.is_usable, top[1], chance[1]):
        np.testing.assert_array_equal(is_usable, wanted)
    scores, labels = scores[wanted], labels[wanted, None]
    order, own = np.argsort(-scores, axis=-1, kind="stable"), np.take_along_axis(scores, labels, 1)
    higher, equal = (scores > own).sum(axis=-1), (scores == own).sum(axis=-1)
    np.testing.assert_array_equal(top[0][wanted], order[:, 0])
    np.testing.assert_array_equal(first.ahead[wanted], (order == labels).argmax(axis=-1))
    np.testing.assert_array_equal([shared.ahead[wanted], shared.tied[wanted]], [higher, equal])
    np.testing.assert_allclose(chance[0][wanted], (higher == 0) / equal, 1e-6)


@pytest.mark.parametrize(("classes", "top_k"), [(8, 1), (32, 1), (8, 2)])
def test_equal_scores_are_no_better_than_guessing(classes, top_k):
    metrics = {
        "default": jm.Accuracy("x", "y", top_k=top_k),
        "first": jm.Accuracy("x", "y", top_k=top_k, ties="first"),
        "fit": jm.Calibration("x", "y", from_logits=True),
    }
    values = {"x": np.zeros((4, classes)), "y": np.zeros(4, int)}
    results = jm.summarize(jm.Metrics(metrics).update(values))
    assert results.pop("fit")["ece"] == 0
    assert results == {"default": top_k / classes, "first": 1}


def test_a_negative_label_is_counted_and_a_negative_prediction_is_wrong():
    results = scored(jm.Accuracy("x", "y"), np.array([7, -1, 2]), np.array([7, 0, -100]))
    assert results == {"m": 0.5, "_nonfinite": {"m": 1}}


def test_a_label_past_32_bits_is_not_cut_to_a_class():
    results = scored(jm.Accuracy("x", "y"), np.eye(2), np.array([0, 2**32]))
    assert results == {"m": 1, "_nonfinite": {"m": 1}}


def test_a_threshold_with_float_labels():
    logits = np.array([-np.inf, 0, 0.1, 0.1, np.inf, 1, 1, 1])
    labels = np.array([0, 0, 1, 0, 1, 0.9, np.nan, 2])
    results = scored(jm.Accuracy("x", "y", threshold=0), logits, labels)
    assert results == {"m": 0.75, "_nonfinite": {"m": 4}}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_vocabulary_is_not_sorted_gathered_or_copied(axis_type):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(4, 32, 8192)), rng.integers(8192, size=(4, 32))
    np.put_along_axis(logits, labels[..., None], 3.25, axis=-1)
    logits, real = logits.astype(jnp.bfloat16), rng.random((4, 32)) < 0.8
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), forms_of("cpu"):
        values = {
            "x": jax.device_put(logits, P("data", None, "model")),
            "y": jax.device_put(labels, P("data")),
        }
        arguments = jm.Metrics({"m": jm.Accuracy("x", "y", top_k=5)}), values, real
        compiled = update.lower(*arguments).compile()
        result = jm.summarize(compiled(*arguments))["m"]
    assert result == pytest.approx(accuracy(logits[real].astype(float), labels[real], top_k=5))
    program, shard_bytes = compiled.as_text(), logits.nbytes // 8
    assert not re.search(r" (sort|all-to-all)\(|TopK", program)
    # Each label's own score is picked on its device, and only such small arrays are exchanged.
    exchanged = re.findall(r"\[([\d,]+)\]\S* (?:gather|all-gather|all-reduce)\(", program)
    assert max(math.prod(map(int, shape.split(","))) for shape in exchanged) <= 4 * labels.size
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes / 8


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_a_gpu_orders_scores_as_a_cpu_does(dtype):
    every_half = np.arange(2**16).astype(np.uint16)
    scores = every_half.view(jnp.bfloat16 if dtype is np.float32 else dtype).astype(dtype)
    bits, _ = ranking._bits(jnp.asarray(scores[~np.isnan(scores.astype(np.float32))]))
    floats, integers = (
        np.unique(np.asarray(order(bits)), return_inverse=True)[1]
        for order in (ranking._order_in_floats, ranking._order)
    )
    np.testing.assert_array_equal(floats, integers)
