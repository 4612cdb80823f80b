"""Devices around `collect` keep states apart, and devices inside it count as lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.taps.results import results

X = np.arange(24.0, dtype=np.float32).reshape(8, 3)


def columns(x):
    def step(_, column):
        jm.tap("x", column, jm.Sum())
        jm.tap("last", column, jm.Last())
        jm.tap("updates", 1, jm.Replicated(jm.Counter()))
        jm.tap("copies", 1, jm.Counter(), mask=column[0] >= 0)
        return None, column

    return jax.lax.scan(step, None, x.T)[1].T


def assert_all_of_x(metrics, devices, times=1):
    found = jm.summarize(metrics)
    assert (found["x"], found["last"]) == (X.sum() * times, X[-1, -1])
    assert (found["updates"], found["copies"]) == (3 * times, 3 * devices * times)


@pytest.mark.slow
def test_pmap_around_collect():
    _, parts = jax.pmap(jm.collect(columns))(jm.Metrics().split(4), X.reshape(4, 2, 3))
    assert jm.summarize(parts)["copies"].tolist() == [3] * 4
    assert_all_of_x(parts.combine(), 4)


@pytest.mark.slow
def test_pmap_inside_collect():
    result, metrics = jm.collect(jax.pmap(columns))(jm.Metrics(), X.reshape(4, 2, 3))
    np.testing.assert_array_equal(result.reshape(8, 3), X)
    assert_all_of_x(metrics, 4)


def test_a_state_made_inside_shard_map():
    mesh = jax.make_mesh((4,), ("data",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    def f(x):
        return jax.tree.map(lambda array: array[None], jm.collect(columns)(jm.Metrics(), x)[1])

    assert_all_of_x(f(jax.device_put(X, jax.NamedSharding(mesh, P("data")))).combine(), 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_nested_shard_maps_in_a_loop_inside_collect(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    inner = jax.shard_map(columns, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    outer = jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    x = jax.device_put(X, jax.NamedSharding(mesh, P(("a", "b"))))
    twice = jm.collect(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: outer(x), x))
    result, metrics = jax.jit(twice)(jm.Metrics(), x)
    np.testing.assert_array_equal(result, X)
    assert_all_of_x(metrics, 4, times=2)


@pytest.mark.slow
def test_a_vmap_over_an_explicitly_sharded_axis():
    def lane(row):
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x + jm.tap("n", 3, jm.Sum()), row)

    x = jax.device_put(X, jax.NamedSharding(mesh := jax.make_mesh((4,), ("data",)), P("data")))
    with jax.set_mesh(mesh):
        result, metrics = jax.jit(jm.collect(jax.vmap(lane)))(jm.Metrics(), x)
    assert jm.summarize(metrics) == {"n": 9 + 6 + 3}
    np.testing.assert_array_equal(result, np.maximum(X, X[3]))


@pytest.mark.slow
def test_an_inner_jit_keeps_its_shardings_and_its_donation():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    rows = jax.NamedSharding(mesh, P("data"))
    step = jax.jit(lambda x: jm.tap("x", x) + 1, out_shardings=rows)
    result, metrics = jm.collect(step)(jm.Metrics(), X)
    assert result.sharding.is_equivalent_to(rows, 2)
    assert jm.summarize(metrics) == {"x": X.mean()}

    x = jnp.asarray(X)
    jm.collect(jax.jit(lambda x: jm.tap("x", x) + 1, donate_argnums=0))(jm.Metrics(), x)
    assert x.is_deleted()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_large_sharded_value_is_neither_gathered_nor_copied(kind):
    @jax.vmap
    @jax.jit
    def lanes(x):
        jm.tap("x", x, mask=True)

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), axis_types=(kind,))):
        sharding = jax.NamedSharding(mesh, P(None, "data"))
        x = jax.ShapeDtypeStruct((8, 2048, 4096), jnp.bfloat16, sharding=sharding)
        compiled = jax.jit(jm.collect(lanes)).lower(jm.Metrics(), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.size / 4 / 10  # of one shard


def on_a_2_by_2_mesh(f, cut="a", **options):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    return jax.shard_map(f, mesh=mesh, in_specs=P(cut), out_specs=P(cut), **options)


def sizes(x):
    jm.tap("length", len(x), jm.Sum())
    jm.tap("ones", jax.jit(jnp.ones, static_argnums=0)(len(x)), jm.Sum())
    jm.tap("steps", 1, jm.Replicated(jm.Counter()))
    return jm.tap("x", x, jm.Sum())


def in_a_scan_under_grad(f):
    """JAX moves the constants out of the loop, into a `shard_map` of their own."""
    return jax.grad(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0].sum())


@pytest.mark.parametrize("options", [{}, {"cut": None}, {"check_vma": False}])
@pytest.mark.slow
def test_a_constant_counts_along_the_one_axis_that_varies(options):
    found = results(in_a_scan_under_grad(on_a_2_by_2_mesh(sizes, **options)), jnp.ones(4))
    assert found == {"x": 4, "length": 4, "ones": 4, "steps": 1}


@pytest.mark.parametrize("metric", [jm.Counter(), jm.Summary(), jm.From("n", jm.Sum())])
def test_a_sum_of_a_constant_is_refused_if_several_axes_vary(metric):
    f = on_a_2_by_2_mesh(lambda x: x + jm.tap("n", len(x), metric), cut=("a", "b"))
    with pytest.raises(ValueError, match=r"'n'.*'a' and 'b'.*axis_index\('b'\) == 0.*Replicated"):
        results(f, jnp.ones(4))


def test_a_ratio_of_a_sum_to_a_device_s_own_share_is_refused():
    def f(x):
        jm.tap("ratio", {"sum": lax.psum(x.sum(), "a"), "n": len(x)}, jm.Ratio("sum", "n"))
        return x

    with pytest.raises(ValueError, match=r"'ratio'.*own share of both, or the psum of both"):
        results(on_a_2_by_2_mesh(f), jnp.ones(4))


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.slow
def test_under_tensor_parallelism_each_value_counts_as_under_plain_jit(checked):
    def layer(x, w, is_real):
        part = x @ w
        values = {"x": x, "w": w, "part": part, "gathered": lax.all_gather(part, "model")}
        values["summed"] = lax.psum(part.sum(), ("data", "model"))
        values["looped"] = lax.fori_loop(0, 2, lambda _, y: lax.psum(y @ w, "model")[:, :1] + x, x)
        jm.tap("all", values, jm.Summary())
        jm.tap("tokens", jnp.ones(len(x), int), jm.Counter(), mask=is_real)
        jm.tap("rows", len(x), jm.Counter(), mask=lax.axis_index("model") == 0)
        jm.tap("mean_rows", len(x))
        jm.tap("recent", x[:, 0], jm.Window(20, reduce="count"))
        jm.tap("by", {"value": part, "code": is_real.astype(int)}, jm.By("code", jm.Summary(), 2))
        # Only the second device along "model" takes this branch.
        lax.cond(w[0, 0] > 0, lambda: jm.tap("branch", x, jm.Summary()), lambda: x)
        return part

    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    specs = {"in_specs": (P("data"), P(None, "model"), P("data")), "out_specs": P("data", "model")}
    f = jax.shard_map(layer, mesh=mesh, check_vma=checked, **specs)
    found = results(f, X, jnp.tile(jnp.arange(4.0), (3, 1)), np.arange(8) < 7)
    counts = {name: each["count"] for name, each in found["all"].items()}
    assert counts == {"x": 24, "w": 12, "part": 32, "gathered": 32, "summed": 1, "looped": 24}
    assert [found[key] for key in ("tokens", "rows", "mean_rows", "recent")] == [7, 8, 4, 8]
    assert (found["by"]["count"].tolist(), found["branch"]["count"]) == ([4, 28], 24)


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("detour", ["cond", "while_loop"])
@pytest.mark.slow
def test_devices_that_take_different_ways_keep_one_clock(detour, is_inside):
    def twice(x):
        return jm.tap("b", jm.tap("a", x)) + 1

    def f(x):
        if detour == "cond":
            lax.cond(x[0] == 0, twice, lambda x: x, x)
        else:
            lax.while_loop(lambda x: x[0] < 3, twice, x)
        jm.tap("loss", lax.pmean(jm.tap("log", jnp.log(x)), "a"))
        return x

    x = jnp.array([0.0, 5.0])
    if is_inside:
        found = results(on_a_2_by_2_mesh(f), x, locate=True)
    else:
        step = jax.pmap(jm.collect(f, locate=True), "a")
        found = jm.summarize(step(jm.Metrics().split(2), x[:, None])[1].combine())
    assert found["_first_nonfinite"]["key"] == "log"


@pytest.mark.slow
def test_only_the_tapped_keys_move_into_a_shard_map():
    step = jax.jit(jm.collect(on_a_2_by_2_mesh(lambda x: jm.tap("x", x))))
    metrics = jm.Metrics({"x": jm.Mean(), "other": jm.Mean(), "idle": [jm.Quantiles()] * 40})
    compiled = step.lower(metrics, X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000
    found = jm.summarize(compiled(metrics.update({"other": 2.0, "x": 11.5}), X)[1])
    assert (found["x"], found["other"]) == (11.5, 2)


@pytest.mark.parametrize("model_devices", [1, 2])
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_on_a_mesh_is_that_of_plain_jit_or_is_refused(check_vma, model_devices):
    def body(x, weights):
        return jax.lax.psum((jm.tap_grad("x", x, jm.Summary()) @ weights).sum(-1), "model")

    auto = (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, model_devices), ("data", "model"), auto)
    specs = {"in_specs": (P("data"), P(None, "model")), "out_specs": P("data")}
    sharded = jax.shard_map(body, mesh=mesh, check_vma=check_vma, **specs)
    step = jax.jit(jm.collect(jax.grad(lambda x, weights: sharded(x, weights).sum())))
    x, weights = jnp.ones((4, 4)), jnp.arange(24.0).reshape(4, 6)
    if model_devices > 1 and not check_vma:
        with pytest.raises(ValueError, match="only a share of the gradient"):
            step(jm.Metrics(), x, weights)
    else:
        found = jm.summarize(step(jm.Metrics(), x, weights)[1])["x"]
        assert (found["count"], found["mean"]) == (16, weights.sum(1).mean())
