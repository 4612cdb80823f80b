"""`instrument` on the things that real models do. Random ones are in `test_random_models.py`."""

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.taps.models.outlines import tapped
from tests.taps.results import collected, results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEY = jax.random.key(0)
X = jnp.arange(12.0).reshape(4, 3) / 4 - 1
MAX = jm.Max()


def tapped_in_linen(model, *args, **options):
    params = jax.eval_shape(model.init, KEY, *args)
    return tapped(jm.instrument(model.apply, metric=MAX, **options), params, *args)


class Apply(nn.Module):
    """A linen module that is a function of itself and its arguments."""

    function: object

    @nn.compact
    def __call__(self, *args):
        return self.function(self, *args)


def pure(function, **options):
    return jm.instrument(lambda *args: Apply(function).apply({}, *args), **options)


def test_outside_collect_nothing_changes():
    model = eqx.nn.MLP(3, 2, 4, 1, key=KEY)
    assert str(jax.make_jaxpr(jm.instrument(model))(X[0])) == str(jax.make_jaxpr(model)(X[0]))


def test_a_tied_head_and_a_nested_apply_have_keys_of_their_own():
    def tied(module, tokens):
        embed = nn.Embed(5, 3, name="embed")
        x = embed(tokens)
        head = nn.Dense(5, use_bias=False, name="head")
        return embed.attend(x) + head.apply({"params": {"kernel": embed.embedding.T}}, x)

    found = tapped_in_linen(Apply(tied), jnp.arange(2))
    assert set(found) == {"output", "embed/output", "embed/attend/output", "head/output"}


def test_different_models_in_one_function_are_kept_apart():
    actor, critic = nn.Dense(2), nn.Dense(1)
    params = [jax.eval_shape(each.init, KEY, X) for each in (actor, critic)]
    both = jm.instrument(lambda a, b: (actor.apply(a, X), critic.apply(b, X)), metric=MAX)
    assert set(tapped(both, *params)) == {"output", "Dense/output"}

    actor, critic = (hk.transform(lambda x, n=n: hk.Linear(n)(x)) for n in (2, 1))
    params = [jax.eval_shape(each.init, KEY, X) for each in (actor, critic)]
    both = lambda a, b: [actor.apply(a, None, X), critic.apply(b, None, X)]  # noqa: E731
    found = tapped(jm.instrument(both, metric=MAX), *params)
    assert set(found) == {"linear/output", "apply/linear/output"}


def test_which_scans_are_layers():
    def model(module, x):
        x = nn.remat_scan(nn.Dense, lengths=(3, 2))(3, name="deep")(x)
        return nn.RNN(nn.SimpleCell(3, name="cell"))(x[None])

    found = tapped_in_linen(Apply(model), X)
    assert found["deep/output"] == (6,) and found["cell/i/output"] == found["cell/output/0"] == ()

    params = jax.eval_shape(jax.vmap(lambda key: nn.Dense(2).init(key, X)), jax.random.split(KEY))
    apply = jm.instrument(nn.Dense(2).apply, metric=MAX)
    assert tapped(lambda each: jax.lax.map(lambda p: apply(p, X), each), params) == {"output": ()}


def test_layers_picked_by_an_index_beside_a_shared_module():
    class Model(eqx.Module):
        layers: eqx.nn.Linear
        shared: eqx.nn.Linear
        dropout: eqx.nn.Dropout

        def __call__(self, x):
            def step(index, x):
                layer = jax.tree.map(lambda stack: stack[index], self.layers)
                return self.dropout(self.shared(layer(x)), key=KEY)

            return jax.lax.fori_loop(0, 2, step, self.dropout(x, key=KEY))

    layers = jax.vmap(lambda key: eqx.nn.Linear(3, 3, key=key))(jax.random.split(KEY))
    model = Model(layers, eqx.nn.Linear(3, 3, key=KEY), eqx.nn.Dropout())
    found = tapped(jm.instrument(model, metric=MAX), X[0])
    assert found == {"output": (), "layers/output": (2,), "shared/output": (), "dropout/output": ()}


def test_traces_from_the_cache_hide_no_module():
    jitted = nn.jit(nn.Dense)
    model = Apply(lambda module, x: jitted(3, name="b")(jitted(3, name="a")(x)))
    params, apply = jax.eval_shape(model.init, KEY, X), jax.jit(model.apply)
    assert tapped(apply, params, X) == {}
    for key in ("one", "two"):
        found = tapped(jm.instrument(apply, key, metric=MAX), params, X)
        assert set(found) == {f"{key}/output", f"{key}/a/output", f"{key}/b/output"}
    assert tapped(apply, params, X) == {}

    model = eqx.filter_jit(eqx.nn.Sequential([eqx.filter_jit(eqx.nn.Linear(3, 3, key=KEY))]))
    assert set(tapped(jm.instrument(model, metric=MAX), X[0])) == {"output", "layers/0/output"}


def test_outputs_that_are_trees_and_modules_named_output():
    def model(module, x):
        found = Apply(lambda _, x: {"z": x, "n": x.argmax(), "a": [-x, "text"]}, name="output")(x)
        assert list(found) == ["z", "n", "a"]
        return found["z"], found["n"]

    found = tapped(pure(model, metric=MAX), X)
    assert set(found) == {"output", "output_/output/z", "output_/output/a/0"}


def test_include_and_grads():
    model = eqx.nn.MLP(3, "scalar", 4, 2, key=KEY)

    def keys(**options):
        return set(tapped(jax.grad(jm.instrument(model, metric=MAX, **options)), X[0]))

    assert keys(include="layers/1") == {"layers/1/output", "layers/1/output_grad"}
    assert keys(include=["*/0", "**/2"], grads=False) == {"layers/0/output", "layers/2/output"}
    with pytest.raises(ValueError, match=r"include='layer/1'.*Did you mean 'layers/1'"):
        keys(include=["**", "layer/1"])


def test_mistakes_say_what_to_pass():
    for model in (nn.Dense(2), eqx.nn.Linear, hk.transform(abs), {"w": X}):
        with pytest.raises(TypeError, match=r"Pass an nnx or equinox module.*model\.apply"):
            jm.instrument(model)
    model = eqx.nn.Linear(3, 3, key=KEY)
    with pytest.raises(ValueError, match=r"no module called.*Pass an nnx or equinox module"):
        tapped(jm.instrument(lambda x: model(x)), X[0])
    with pytest.raises(TypeError, match="metric="):
        jm.instrument(model, metric=jm.Summary)
    with pytest.raises(ValueError, match=r"mask of shape \(5,\)"):
        tapped(jm.instrument(model, mask=np.ones(5)), X[0])

    class Stacking(eqx.nn.Sequential):
        def __call__(self, x):
            return jax.tree.map(lambda *each: jnp.stack(each), *self.layers)

    with pytest.raises(ValueError, match="Stack them when it is made"):
        tapped(jm.instrument(Stacking([model, model])), X[0])


@pytest.mark.slow
def test_masked_logits_are_no_alarm_and_a_nan_is_placed_innermost():
    def model(module, x):
        logits = Apply(lambda _, x: jnp.where(jnp.tri(4, 3), x, -jnp.inf), name="logits")(x)
        root = Apply(lambda _, x: Apply(lambda _, x: jnp.sqrt(x), name="root")(x) + 1, name="outer")
        return root(nn.softmax(logits) + x.min())

    step = jax.jit(jm.collect(pure(model, metric=jm.Min()), locate=True))
    healthy, broken = (jm.summarize(step(jm.Metrics(), x)[1]) for x in (X + 2, X))
    assert set(healthy) == {"model"} and healthy["model"]["logits"]["output"] == 1
    assert broken["_first_nonfinite"]["key"] == "model/outer/root/output"


@pytest.mark.slow
def test_a_mask_finds_its_axes_among_those_of_vmaps():
    class Tokens(eqx.Module):
        each: eqx.nn.Lambda

        def __call__(self, x):
            return jax.vmap(self.each)(x)

    model, x = Tokens(eqx.nn.Lambda(jnp.negative)), jnp.arange(27.0).reshape(3, 3, 3)
    mask = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1]], bool)

    def both(x):
        jax.vmap(jm.instrument(model, "whole", metric=jm.Sum(), mask=mask))(x)
        jax.vmap(lambda x, row: jm.instrument(model, "rows", metric=jm.Sum(), mask=row)(x))(x, mask)

    found = flatten(results(both, x))
    assert list(found.values()) == [-x[mask].sum()] * 4


@pytest.mark.slow
def test_gradients_are_added_in_the_same_order():
    def model(module, x):
        same = nn.Dropout(0.5, deterministic=True)(x)
        a, b = Apply(lambda _, x: (jnp.sin(x),) * 2)(same)
        return (same * a / 3 + same / 7 * b + jnp.exp(a) + jnp.tan(b) + x / 11).sum()

    x, grad = jax.random.normal(KEY, (100,)), jax.grad(pure(model, metric=MAX))
    chex.assert_trees_all_equal(collected(grad, x)[0], jax.jit(grad)(x))


@pytest.mark.slow
def test_linen_and_equinox_return_their_state():
    def layers(module, x):
        x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))
        return nn.MultiHeadAttention(1, decode=True)(x[:, None])

    def in_linen():
        variables = Apply(layers).init(KEY, X)
        apply = jm.instrument(Apply(layers).apply, metric=MAX)
        return apply(variables, X, rngs={"dropout": KEY}, mutable=["batch_stats", "cache"])

    def in_equinox():
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
        model = jm.instrument(eqx.nn.Sequential([norm, eqx.nn.Dropout()]), metric=MAX)
        each = jax.vmap(lambda x: model(x, state, key=KEY), axis_name="batch", out_axes=(0, None))
        return each(X)

    for function, last in [
        (in_linen, "MultiHeadAttention_0/output"),
        (in_equinox, "layers/1/output"),
    ]:
        result, found = collected(function)
        chex.assert_trees_all_equal(*map(jax.tree.leaves, (result, jax.jit(function)())))
        assert flatten(found["model"])[last] == found["model"]["output"] == result[0].max()


@pytest.mark.end_to_end
def test_the_resnet_that_haiku_publishes():
    def resnet(images):
        return hk.nets.ResNet([1] * 4, 10, channels_per_group=[4] * 4)(images, is_training=True)

    model, images = hk.transform_with_state(resnet), jax.random.normal(KEY, (2, 32, 32, 3))
    params, state = jax.jit(model.init)(KEY, images)

    def by_hand():
        outputs = {}

        def note(method, args, kwargs, context):
            result = method(*args, **kwargs)
            if context.method_name == "__call__":
                outputs[f"model/{context.module.module_name}/output/rms"] = result
            return result

        with hk.intercept_methods(note):
            return model.apply(params, state, None, images), outputs

    wanted, outputs = jax.jit(by_hand)()
    result, found = collected(jm.instrument(model.apply), params, state, None, images)
    chex.assert_trees_all_close(result, wanted, atol=1e-4)
    sizes = {key: np.sqrt(np.mean(np.float64(x) ** 2)) for key, x in outputs.items()}
    assert len(sizes) > 60 and all(f"model/{name}/output/rms" in sizes for name in params)
    assert {key: flatten(found)[key] for key in sizes} == pytest.approx(sizes, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("is_manual", [True, False])
@pytest.mark.slow
def test_a_model_on_a_mesh_of_data_and_weights(is_manual):
    kernel, mask = jnp.arange(12.0).reshape(3, 4), np.array([True, True, False, True])

    def grad(kernel, x, mask):
        apply = jm.instrument(
            nn.Dense(kernel.shape[1], use_bias=False).apply, metric=jm.Sum(), mask=mask
        )
        return jax.grad(lambda x: (apply({"params": {"kernel": kernel}}, x) ** 2).sum() / 2)(x)

    specs = P(None, "model"), P("data"), P("data")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        step = jax.shard_map(grad, in_specs=specs, out_specs=P("data")) if is_manual else grad
        specs = specs if is_manual else (P(), *specs[1:])
        found = results(step, *map(jax.device_put, (kernel, X, mask), specs))
    assert found["model"] == dict.fromkeys(["output", "output_grad"], (X @ kernel)[mask].sum())
