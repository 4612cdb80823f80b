import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import LogNorm

from jaxmetrics import plot_runs
from tests.analysis.sweeps import notes, titles


def frame(values, template="hidden/{}", name="a", **columns):
    layers = {template.format(layer): row for layer, row in enumerate(values)}
    return pd.DataFrame({"run": name, "step": 10 * np.arange(len(values[0])), **layers, **columns})


def mesh_of(runs, **options):
    (panel,) = plot_runs(runs, **options).axes
    return panel.collections[0]


@pytest.mark.parametrize(
    ("template", "keys", "title"),
    [
        ("hidden/{}", "hidden", "hidden"),
        ("h/{}/mlp", "h", "h/*/mlp"),
        ("h/{}/mlp", "h/*/mlp", "h/*/mlp"),
        ("m/Dense_{}/rms", "**/rms", "m/Dense_*/rms"),
    ],
)
def test_48_layers_are_one_panel_in_their_order(template, keys, title):
    values = np.random.default_rng(0).uniform(1, 2, (48, 7))
    values[5, 2] = np.nan
    figure = plot_runs(frame(values, template, loss=1.0), keys=keys)
    (mesh,) = figure.axes[0].collections
    assert titles(figure) == [title]
    np.testing.assert_equal(mesh.get_array().filled(np.nan), values)
    assert mesh.get_coordinates()[0, :, 0].tolist() == list(range(-5, 70, 10))


def test_a_layer_that_is_named_is_a_curve():
    values = np.arange(24.0).reshape(12, 2)
    figure = plot_runs(frame(values), keys=["hidden/3", "hidden/4"])
    assert titles(figure) == ["hidden/3", "hidden/4"]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [6, 7]


@pytest.mark.parametrize(
    ("key", "values", "ends", "is_log"),
    [
        ("rms", [0.4, 1, 2], (0.4, 2), False),
        ("rms", [0.4, 1, 50], (0.4, 50), True),
        ("rms", [0, 1, 50], (0.1, 50), True),
        ("rms", [1, 2, np.inf], (1, 2), False),
        ("zeros", [0.001, 0.5, 1], (0.001, 1), False),
        ("mean", [-1, 0.01, 3], (-3, 3), False),
    ],
)
def test_colours_are_logarithmic_if_the_range_is_wide(key, values, ends, is_log):
    mesh = mesh_of(frame(np.array(values)[:, None], f"x/{key}/{{}}"))
    assert (mesh.get_clim(), isinstance(mesh.norm, LogNorm)) == (ends, is_log)
    assert not mesh.norm(mesh.get_array()).mask.any()


@pytest.mark.parametrize("reports", [200, 201, 700, 10_000])
def test_a_long_run_keeps_each_lone_spike_and_dip_in_its_place(reports):
    random = np.random.default_rng(reports)
    values = random.uniform(1, 1.2, (24, reports))
    at = random.integers(50, reports, 24)
    planted = np.where(np.arange(24) % 2, 9, 0.5)
    values[np.arange(24), at] = planted
    mesh = mesh_of(frame(values))
    cells, edges = mesh.get_array(), mesh.get_coordinates()[0, :, 0]
    assert cells.shape[1] <= 200 and np.isin(cells, values).all()
    np.testing.assert_equal(cells[np.arange(24), np.searchsorted(edges, 10 * at) - 1].data, planted)


def test_the_steps_and_the_x_axis_are_those_of_the_curves():
    values = np.arange(1.0, 13).reshape(3, 4)
    mesh = mesh_of(frame(values, left=[3, 2, 1, 0]), x="left", steps=(10, None))
    np.testing.assert_equal(mesh.get_array().data, values[:, :0:-1])


def test_of_several_runs_the_panel_shows_the_one_that_skipped_values():
    values = np.arange(6.0).reshape(3, 2)
    other = frame(values + 1, name="b", **{"_nonfinite/hidden": [0, 4]})
    (panel,) = plot_runs(pd.concat([frame(values), other])).axes
    assert panel.get_title() == "hidden\nin b"
    assert notes(panel) == "4 non-finite values skipped in 'b'"


def test_a_layer_that_goes_wrong_leads_after_the_loss_in_its_own_run():
    random = np.random.default_rng(0)
    keys = [f"model/blocks/{each}/rms" for each in ("output", "output_grad", "mlp/up/output")]

    def run(name, growth):
        layers = {f"{key}/{n}": random.uniform(1, 1.1, 100) for key in keys for n in range(24)}
        layers[f"{keys[2]}/17"] *= growth ** np.arange(-50, 50).clip(min=0)
        return pd.DataFrame({"run": name, "step": range(100), "loss": 3.0, **layers})

    runs = pd.concat([run("healthy", 1.0), run("sick", 1.1)])
    figure = plot_runs(runs)
    first = [title.replace("\n", " ") for title in titles(figure)]
    assert first == ["loss", *(f"{keys[at]} in sick" for at in (2, 0, 1))]
    assert notes(figure.axes[1]).startswith("sick: ") and "layer 17" in notes(figure.axes[1])
    assert not notes(plot_runs(runs, steps=(0, 40)).axes[1])
