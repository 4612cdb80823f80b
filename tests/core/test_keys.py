import jax
import jax.numpy as jnp
import pytest
from flax import struct

import jaxmetrics as jm


def test_three_spellings_name_one_key():
    metrics = jm.Metrics({("a", "b"): jm.Sum()})
    for values in ({"a/b": 1}, {("a", "b"): 2}, {"a": {"b": 4}}):
        metrics = metrics.update(values)
    assert jm.summarize(metrics.log(("a", "b"), 8)) == {"a": {"b": 15.0}}


def test_the_paths_of_any_pytree_become_keys():
    @struct.dataclass
    class Layer:
        kernel: object

    params = {"layers": [Layer(jnp.array([1.0, 3.0])), Layer(jnp.ones(1))], "unused": None}
    metrics = jm.Metrics(jax.tree.map(lambda _: jm.Mean(), params)).update(params)
    assert jm.summarize(metrics) == {"layers": {"0": {"kernel": 2.0}, "1": {"kernel": 1.0}}}


def test_structure_does_not_depend_on_the_order_of_declaration():
    declared = {"b": jm.Mean(), "c": jm.Max(), "a": jm.Mean()}
    logged = jm.Metrics().log("a", 1.0).log("c", 1.0, jm.Max()).log("b", 1.0)
    assert jax.tree.structure(logged) == jax.tree.structure(jm.Metrics(declared))


def test_keys_with_one_recipe_share_one_array():
    declared = {f"k{n}": jm.From("x", jm.Mean()) if n % 2 else jm.Mean() for n in range(50)}
    assert len(jax.tree.leaves(jm.Metrics(declared))) == 1


def test_sources_are_relative_to_their_dict():
    declared = {
        "total": jm.From("reward", jm.Sum()),
        "reward": jm.Max(),
        "per_game": jm.Ratio("reward", "done"),
    }
    metrics = jm.Metrics({"a": declared, "b": declared})
    results = jm.summarize(metrics.update({"a": {"reward": jnp.array([1, 5]), "done": 2}}))
    assert results["a"] == {"total": 6.0, "reward": 5.0, "per_game": 3.0}
    assert results["b"]["total"] == 0


def test_repr_lists_the_declaration():
    metrics = jm.Metrics({"loss": jm.Ema(0.1), "a": {"b": jm.Replicated(jm.Window(5))}}).split(2)
    assert repr(metrics) == (
        "Metrics({\n"
        "    'a/b': Replicated(metric=Window(size=5)),\n"
        "    'loss': Ema(coeff=0.1),\n"
        "}, batch_shape=(2,))"
    )


@pytest.mark.parametrize(
    ("declaration", "error", "message"),
    [
        ({"a": jm.Mean(), "a/b": jm.Mean()}, ValueError, "'a' cannot hold a value and be the"),
        ({"a/b": jm.Mean(), "a": {"b": jm.Sum()}}, ValueError, "'a/b' is given twice"),
        ({"_a": jm.Mean()}, ValueError, "'_a' starts with '_'"),
        ({"a//b": jm.Mean()}, ValueError, "empty part"),
        ({"a": jm.Mean}, TypeError, "'a' needs a metric.*Call the class"),
        ({"a": "mean"}, TypeError, "'a' needs a metric"),
        (jm.Mean(), TypeError, "by key"),
        ({"big": jm.Window(10**9)}, ValueError, "GiB.*'big'.*smaller window"),
        ({"big": jm.Heatmap((10**5, 10**5))}, ValueError, "GiB.*'big'"),
        ({"big": jm.Quantiles(shape=(1000, 1000))}, ValueError, "GiB.*'big'"),
    ],
)
def test_bad_declarations(declaration, error, message):
    with pytest.raises(error, match=message):
        jm.Metrics(declaration)
