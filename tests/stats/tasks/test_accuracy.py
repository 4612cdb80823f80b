import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.stats.tasks.ranking import rank_of, top_class
from tests.stats.tasks.cases import accuracy
from tests.stats.tasks.together import scored, update


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_ranks_follow_a_stable_sort_through_ties_zeros_and_infinities(dtype):
    rng = np.random.default_rng(0)
    choices = np.array([-np.inf, -np.inf, -2, -0.0, 0.0, 0.5, 3, np.inf, np.nan, -np.nan])
    scores, labels = rng.choice(choices, (3000, 3)), rng.integers(3, size=3000)
    (ranks, usable), (top, also_usable) = jax.jit(lambda x, y: (rank_of(x, y), top_class(x)))(
        scores.astype(dtype), labels
    )
    wanted = np.isfinite(scores.max(axis=-1))
    order = np.argsort(-scores, axis=-1, kind="stable")
    np.testing.assert_array_equal([usable, also_usable], [wanted, wanted])
    np.testing.assert_array_equal(np.array(top)[wanted], order[wanted, 0])
    np.testing.assert_array_equal(
        np.array(ranks)[wanted], (order == labels[:, None]).argmax(axis=-1)[wanted]
    )


def test_constant_logits_score_as_guessing_the_first_classes():
    assert scored(jm.Accuracy("x", "y", top_k=2), np.zeros((8, 8)), np.arange(8)) == {"m": 0.25}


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
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)):
        values = {
            "x": jax.device_put(logits, P("data", None, "model")),
            "y": jax.device_put(labels, P("data")),
        }
        arguments = jm.Metrics({"m": jm.Accuracy("x", "y", top_k=5)}), values, real
        compiled = update.lower(*arguments).compile()
        result = jm.summarize(compiled(*arguments))["m"]
    assert result == pytest.approx(accuracy(logits[real].astype(float), labels[real], top_k=5))
    program, shard_bytes = compiled.as_text(), logits.nbytes // 8
    assert not re.search(r" (sort|gather|all-to-all)\(|TopK", program)
    exchanged = re.findall(r"\[([\d,]+)\]\S* all-(?:gather|reduce)\(", program)
    assert max(math.prod(map(int, shape.split(","))) for shape in exchanged) <= 4 * labels.size
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes / 8
