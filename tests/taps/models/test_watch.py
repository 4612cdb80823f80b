"""`watch`, against norms taken in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from jaxmetrics.engine.group import MOST_STACKED
from jaxmetrics.taps.models import subtrees
from tests.taps.results import results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def tree(seed):
    shapes = {"body": {"kernel": (4, 3), "bias": (3,)}, "scale": ()}
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.float32(random.normal(size=shape)),
        shapes,
        is_leaf=lambda x: type(x) is tuple,
    )


def norms(tree):
    sizes = {key: np.linalg.norm(np.float64(x)) for key, x in flatten(tree).items()}
    return sizes | {"total": np.linalg.norm(list(sizes.values()))}


def watched(optimizer, grads, params=None):
    return results(optimizer.update, grads, optimizer.init(grads), params)


@pytest.mark.parametrize("plain", [optax.adamw(0.1), optax.MultiSteps(optax.sgd(0.1), 1)])
@pytest.mark.slow
def test_norms_and_an_unchanged_optimizer(plain):
    optimizer, grads, params = jm.watch(plain, key="opt", depth=2), tree(0), tree(1)
    arguments = grads, plain.init(params), params
    assert type(optimizer) is type(plain)
    chex.assert_trees_all_equal(optimizer.init(params), arguments[1])
    assert str(jax.make_jaxpr(optimizer.update)(*arguments)) == str(
        jax.make_jaxpr(plain.update)(*arguments)
    )

    result, metrics = jax.jit(jm.collect(optimizer.update))(jm.Metrics(), *arguments)
    chex.assert_trees_all_close(result, jax.jit(plain.update)(*arguments))
    moved, sizes = norms(result[0]), norms(params)
    wanted = {"grad_norm": norms(grads), "update_norm": moved, "param_norm": sizes}
    wanted["update_ratio"] = {key: moved[key] / sizes[key] for key in sizes}
    assert flatten(jm.summarize(metrics)) == pytest.approx(flatten({"opt": wanted}), rel=1e-5)


@pytest.mark.slow
def test_depth_no_params_and_extra_arguments():
    found = watched(jm.watch(optax.sgd(1.0)), tree(0))["optimizer"]
    assert {name: set(each) for name, each in found.items()} == dict.fromkeys(
        ["grad_norm", "update_norm"], frozenset({"body", "scale", "total"})
    )
    assert found["grad_norm"]["body"] == pytest.approx(norms(tree(0)["body"])["total"])

    polyak, x = jm.watch(optax.polyak_sgd()), jnp.array([3.0, 4.0])
    _, metrics = jm.collect(polyak.update)(jm.Metrics(), x, polyak.init(x), value=5.0)
    assert jm.summarize(metrics)["optimizer"]["update_norm"] == {"total": pytest.approx(1)}


def test_zero_parameters_look_healthy_and_a_nan_gradient_does_not():
    grads = {"bias": jnp.full(4096, 300, jnp.float16), "broken": jnp.array([jnp.nan])}
    params = {"bias": jnp.zeros(4096, jnp.float16), "broken": jnp.ones(1)}
    found = watched(jm.watch(optax.sgd(1.0)), grads, params)
    assert found["optimizer"]["grad_norm"]["bias"] == 300 * 64  # its square overflows float16
    assert np.isnan(found["optimizer"]["update_ratio"]["bias"])
    assert found["_nonfinite"]["optimizer"]["update_ratio"] == {"broken": 1, "total": 1}


@pytest.mark.slow
def test_histograms():
    grads = {"a": [jnp.array([0.0, -2e-3]), jnp.array([5.0])], "b": jnp.array([2e4])}
    counts = watched(jm.watch(optax.sgd(1.0), histograms=True), grads)["optimizer"]["grad_log10"]
    edges = [-np.inf, *np.linspace(-12, 3, 31), np.inf]
    for key, sizes in {"a": [1e-30, 2e-3, 5], "total": [1e-30, 2e-3, 5, 2e4]}.items():
        np.testing.assert_array_equal(counts[key], np.histogram(np.log10(sizes), edges)[0])


@pytest.mark.slow
def test_axis_name_sums_shards_and_not_copies():
    optimizer = jm.watch(optax.sgd(1.0), depth=2, histograms=True, axis_name="model")
    specs = {"body": {"kernel": P("model"), "bias": P()}, "scale": P()}
    mesh = jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs)
    def update(grads):
        return optimizer.update(grads, optimizer.init(grads))[0]

    found = jm.summarize(jax.jit(jm.collect(update))(jm.Metrics(), tree(0))[1])["optimizer"]
    assert flatten(found["grad_norm"]) == pytest.approx(norms(tree(0)))
    counts = {key: bins.sum() for key, bins in flatten(found["grad_log10"]).items()}
    assert counts == {"body/kernel": 12, "body/bias": 3, "scale": 1, "total": 16}


def test_errors():
    with pytest.raises(TypeError, match=r"optax\.adam\(1e-3\)"):
        jm.watch(optax.adam)
    with pytest.raises(ValueError, match="depth=-1"):
        jm.watch(optax.sgd(1.0), depth=-1)
    with pytest.raises(ValueError, match="depth=0"):
        watched(jm.watch(optax.sgd(1.0)), {"total": jnp.ones(2)})


def test_norms_whose_squares_do_not_fit_in_a_float():
    optimizer = jm.watch(optax.sgd(1.0))
    step = jax.jit(jm.collect(optimizer.update))
    for scale in 10.0 ** np.arange(-37, 38):
        grads = {"a": np.float32(3 * scale), "b": np.float32([0, -4 * scale])}
        found = jm.summarize(step(jm.Metrics(), grads, optimizer.init(grads))[1])["optimizer"]
        wanted = {"a": 3 * scale, "b": 4 * scale, "total": 5 * scale}
        assert found["grad_norm"] == pytest.approx(wanted, rel=1e-6, abs=0)


LAYERS = np.float32([[3, 4]]) * np.float32([[1e-25], [1], [1e20], [0]])
LAYER_NORMS = [5e-25, 5, 5e20, 0]


@pytest.mark.slow
def test_each_seed_and_each_layer_is_scaled_apart():
    optimizer = jm.watch(optax.sgd(1.0), stacked="layers")
    step = jax.vmap(jm.collect(lambda x: optimizer.update(x, optimizer.init(x))), (None, 0))
    metrics = jax.jit(step)(jm.Metrics(), {"layers": LAYERS.reshape(2, 2, 2)})[1]
    found = jm.summarize(metrics)["optimizer"]["grad_norm"]
    np.testing.assert_allclose(found["layers"].ravel(), LAYER_NORMS, rtol=1e-6)
    np.testing.assert_allclose(found["total"], [5, 5e20], rtol=1e-6)


@pytest.mark.slow
def test_layers_that_are_sharded_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        grads = {"layers": jax.device_put(LAYERS, P("a", "b")), "head": jnp.array([3 + 4j])}
        found = watched(jm.watch(optax.sgd(1.0), stacked="layers"), grads)["optimizer"]["grad_norm"]
    np.testing.assert_allclose(found["layers"], LAYER_NORMS, rtol=1e-6)
    assert (found["head"], found["total"]) == pytest.approx((5, 5e20))


def test_healthy_gradients_do_not_trip_jax_s_own_checks():
    optimizer, grads = jm.watch(optax.sgd(1.0)), jnp.array([3.0, 4.0])
    with jax.debug_nans(True), jax.debug_infs(True):
        _, metrics = jm.collect(optimizer.update)(jm.Metrics(), grads, optimizer.init(grads))
    assert jm.summarize(metrics)["optimizer"]["grad_norm"] == {"total": 5}


@pytest.mark.slow
def test_over_shows_a_spike():
    optimizer = jm.watch(optax.sgd(1.0), over=jm.Summary())
    found = results(
        lambda xs: jax.lax.map(lambda x: optimizer.update(x, optimizer.init(x)), xs),
        jnp.array([1.0, -10.0, 1.0]),
    )["optimizer"]["grad_norm"]["total"]
    assert (found["mean"], found["max"], found["count"]) == (4, 10, 3)


@pytest.mark.parametrize(
    ("depth", "keys"),
    [
        (0, {"model/layers"}),
        (1, {"model/layers", "model/head", "scale"}),
        (3, {"model/layers/a", "model/layers/b", "model/head", "scale"}),
    ],
)
@pytest.mark.slow
def test_stacked_subtrees_have_a_norm_for_each_layer(depth, keys):
    a, b = np.float32([[3, 0], [0, 1], [5, 0]]), np.float32([4, 0, 12])
    grads = {"model": {"layers": {"a": a, "b": b}, "head": np.float32([0, 1])}, "scale": 0.0}
    optimizer = jm.watch(optax.sgd(0.5), depth=depth, stacked="model/layers", histograms=not depth)
    found = watched(optimizer, grads, grads)["optimizer"]
    wanted = {"model/layers": [5, 1, 13], "model/layers/a": [3, 1, 5], "model/layers/b": b}
    wanted |= {"model/head": 1, "scale": 0, "total": 14}
    assert set(flatten(found["grad_norm"])) == {*keys, "total"}
    for key, norm in flatten(found["grad_norm"]).items():
        np.testing.assert_allclose(norm, wanted[key], rtol=1e-6)
        ratio = np.where(wanted[key], 0.5, np.nan)
        np.testing.assert_allclose(flatten(found["update_ratio"])[key], ratio, rtol=1e-6)
    if not depth:
        counts = {key: x.sum(-1) for key, x in flatten(found["grad_log10"]).items()}
        assert counts == {"model/layers": 9, "total": 12}


def test_mistakes_in_stacked_and_over():
    with pytest.warns(UserWarning, match="stacked='bdy'.*Did you mean 'body'"):
        watched(jm.watch(optax.sgd(1.0), stacked="bdy"), tree(0))
    with pytest.raises(ValueError, match=r"stacked='body'.*\(3,\), \(4, 3\)"):
        watched(jm.watch(optax.sgd(1.0), stacked="body"), tree(0))
    with pytest.raises(TypeError, match=r"over=.*Summary\(\)"):
        jm.watch(optax.sgd(1.0), over=jm.Summary)


def test_the_default_depth_is_where_the_tree_branches():
    layer = {"kernel": jnp.full(4, 1.5), "bias": jnp.array([4.0])}
    for grads, wanted in [
        ({"params": {"Dense_0": layer, "Dense_1": layer}}, {"params/Dense_0", "params/Dense_1"}),
        ({"mlp/~/a": layer, "mlp/~/b": layer}, {"mlp/~/a", "mlp/~/b"}),
        ({"params": {"only": jnp.ones(2)}}, {"params"}),
    ]:
        optimizer = jm.watch(optax.identity())
        state = jax.eval_shape(jm.collect(optimizer.update), jm.Metrics(), grads, ())[1]
        found = flatten(jm.summarize(jm.Metrics().declare(state))["optimizer"]["grad_norm"])
        assert set(found) == {*wanted, "total"}


ACCUMULATING = {
    "around": lambda **options: jm.watch(optax.MultiSteps(optax.sgd(0.1), 4, **options)),
    "inside": lambda **options: optax.MultiSteps(jm.watch(optax.sgd(0.1)), 4, **options),
    "in a chain": lambda **options: optax.chain(
        optax.identity(),
        jm.watch(optax.MultiSteps(optax.sgd(0.1), 4, **options).gradient_transformation()),
    ),
}


@pytest.mark.parametrize(
    ("place", "use_grad_mean"), [("around", True), ("inside", True), ("in a chain", False)]
)
@pytest.mark.slow
def test_accumulated_gradients_count_on_the_steps_that_apply_them(place, use_grad_mean):
    skip = optax.skip_not_finite
    optimizer = ACCUMULATING[place](use_grad_mean=use_grad_mean, should_skip_update_fn=skip)
    params = jnp.array([6.0, 8.0])
    # Four whose mean is (0, 1), with a rejected one among them, and then one too few.
    grads = jnp.array([[4, 1], [-4, 1], [5, 1], [np.nan, 0], [-5, 1], [9, 9], [9, 9], [9, 9]])

    def step(state, grad):
        return optimizer.update(grad, state, params)[::-1]

    found = results(lambda grads: jax.lax.scan(step, optimizer.init(params), grads), grads)
    size = 1 if use_grad_mean else 4
    wanted = {"grad_norm": size, "update_norm": size / 10, "update_ratio": size / 100}
    wanted = {f"optimizer/{key}/total": x for key, x in (wanted | {"param_norm": 10}).items()}
    assert flatten(found) == pytest.approx(wanted, rel=1e-5)


def test_an_accumulation_that_cannot_be_seen_is_refused():
    hidden = optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 4), 1)
    with pytest.raises(ValueError, match=r"watch\(MultiSteps"):
        watched(jm.watch(hidden), jnp.ones(2))
    with pytest.raises(ValueError, match=r"chain\(watch\(optimizer\), apply_every"):
        watched(jm.watch(optax.chain(optax.sgd(0.1), optax.apply_every(4))), jnp.ones(2))


@pytest.mark.slow
def test_layers_on_any_axis():
    kernel, scale = np.random.default_rng(0).normal(size=(2, 8, 3, 8)).astype("f4")
    grads = {"decoder": {"kernel": kernel, "scale": scale[0].T}, "head": kernel[0]}
    optimizer = jm.watch(optax.sgd(1.0), stacked={"decoder": 1, "head": -2})
    found = watched(optimizer, grads)["optimizer"]["grad_norm"]
    squares = np.square(kernel).sum((0, 2)) + np.square(scale[0]).sum(1)
    np.testing.assert_allclose(found["decoder"], np.sqrt(squares), rtol=1e-6)
    np.testing.assert_allclose(found["head"], np.linalg.norm(kernel[0], axis=1), rtol=1e-6)


def in_shards(optimizer, specs, **options):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs, **options)
    def update(grads):
        return optimizer.update(grads, optimizer.init(grads))[0]

    return update


@pytest.mark.slow
def test_devices_that_hold_different_layers():
    grads = {"layers": LAYERS, "head": np.float32([1e20])}
    optimizer = jm.watch(optax.sgd(1.0), stacked="layers", axis_name="b", layer_axis_name="a")
    update = in_shards(optimizer, {"layers": P("a", "b"), "head": P()})
    found = results(update, grads)["optimizer"]["grad_norm"]
    np.testing.assert_allclose(found["layers"], LAYER_NORMS, rtol=1e-6)
    assert (found["head"], found["total"]) == pytest.approx((1e20, 26**0.5 * 1e20))


@pytest.mark.slow
def test_layers_are_not_mixed_across_devices():
    def layer_norms(spec, **options):
        update = in_shards(jm.watch(optax.sgd(1.0), stacked="layers", **options), {"layers": spec})
        return results(update, {"layers": LAYERS})["optimizer"]["grad_norm"]["layers"]

    np.testing.assert_allclose(layer_norms(P(None, "a"), axis_name="a"), LAYER_NORMS, rtol=1e-6)
    for options in [{}, {"axis_name": "a"}]:
        with pytest.raises(ValueError, match=r"different layers of 'layers'.*layer_axis_name"):
            layer_norms(P("a"), **options)


def test_shards_that_collect_cannot_see_need_layer_axis_name():
    optimizer = jm.watch(optax.identity(), stacked="layers", axis_name="a")
    step = jax.pmap(lambda x: jm.collect(optimizer.update)(jm.Metrics(), {"layers": x}, ()), "a")
    with pytest.raises(ValueError, match=r"layer_axis_name=\(\)"):
        step(LAYERS.reshape(2, 2, 2))


@pytest.mark.slow
def test_unchecked_shards_are_refused_if_an_array_is_whole():
    optimizer = jm.watch(optax.adam(1.0), axis_name="a")

    def norms_of(grads, specs):
        update = in_shards(optimizer, specs, check_vma=False)
        return results(update, grads)["optimizer"]["grad_norm"]

    grads, specs = {"cut": jnp.array([0.0, 4.0])}, {"cut": P("a")}
    assert norms_of(grads, specs) == {"cut": 4, "total": 4}
    with pytest.raises(ValueError, match=r"along 'a'.*shape \(3,\).*check_vma=True"):
        norms_of(grads | {"whole": jnp.ones(3)}, specs | {"whole": P()})


@pytest.mark.slow
def test_two_watches_and_two_shapes_of_tree_are_kept_apart():
    first, second = (jm.watch(optax.identity(), depth=0) for _ in range(2))

    def step(x):
        second.update(x, ())
        first.update(99 * x, ())
        second.update(jnp.full(4, x), ())
        second.update(5 * x, ())

    found = {key: each["grad_norm"]["total"] for key, each in results(step, 1.0).items()}
    assert found == {"optimizer": 3, "optimizer_2": 99, "optimizer_3": 2}


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_a_random_tree_of_small_and_large_arrays(devices, monkeypatch):
    monkeypatch.setattr(subtrees, "most_shards", lambda _: devices)
    random, large = np.random.default_rng(devices), MOST_STACKED // 8 + 1
    shapes = {"h/a": (4, 2, large), "h/b": (4, 2, large - 1), "h/c": (4, 2), "e/a": (8, large)}
    shapes |= {"e/b": (4, 2), "f": (4, 2)}
    mesh = jax.make_mesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))

    def random_tree():
        size = 10.0 ** random.integers(-15, 15)
        flat = {key: np.float32(size * random.normal(size=x)) for key, x in shapes.items()}
        return flat, jax.device_put(flat, jax.NamedSharding(mesh, P("d")))

    def wanted(tree):
        squares = {key: np.float64(x) ** 2 for key, x in tree.items()}
        layers = sum(np.atleast_3d(squares[f"h/{name}"]).sum((0, 2)) for name in "abc")
        sums = {"h": layers, "e": squares["e/a"].sum() + squares["e/b"].sum()}
        sums |= {"f": squares["f"].sum(), "total": sum(x.sum() for x in squares.values())}
        return jax.tree.map(np.sqrt, sums)

    (grads, sharded_grads), (params, sharded_params) = random_tree(), random_tree()
    optimizer = jm.watch(optax.sgd(0.5), stacked={"h": 1})
    found = watched(optimizer, sharded_grads, sharded_params)["optimizer"]
    ratios = jax.tree.map(lambda grad, param: grad / 2 / param, wanted(grads), wanted(params))
    chex.assert_trees_all_close(
        [found[name] for name in ("grad_norm", "param_norm", "update_ratio")],
        [wanted(grads), wanted(params), ratios],
        rtol=1e-6,
    )
