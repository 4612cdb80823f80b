"""How results of each kind become numbers, histograms and pictures."""

import io

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers.render import pictures
from jaxmetrics.writers.render.charts import charts_of
from tests.writers.samples import INF, NAN


def shown(value, kind=None, edges=None):
    record = Record(0, {"k": value}, kinds={"k": kind}, edges={"k": edges} if edges else {})
    return dict(charts_of(record))


def test_array_is_a_curve_for_each_element_with_data():
    assert shown(np.array([[1, NAN], [INF, 4]])) == {"k/0/0": 1, "k/1/0": INF, "k/1/1": 4}
    assert shown(np.array([2**62 + 1, 0])) == {"k/0": 2**62 + 1, "k/1": 0}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, jnp.bfloat16, np.uint8, np.int64])
def test_numpy_and_jax_scalars_become_python_numbers(dtype):
    for value in (
        np.asarray(3, dtype),
        np.asarray(3, dtype)[()],
        jnp.asarray(np.asarray(3, dtype)),
    ):
        number = shown(value)["k"]
        assert number == 3
        assert type(number) is (int if np.issubdtype(dtype, np.integer) else float)


@pytest.mark.parametrize("kind", ["scalar", "array", "series", "image"])
@pytest.mark.parametrize(
    "value", [None, NAN, [], [None], np.full((2, 2), NAN), np.zeros((0, 3, 3))]
)
def test_no_data_shows_nothing(value, kind):
    assert shown(value, kind) == {}


def test_under_and_overflow_become_bins_only_when_used():
    bins = shown(np.array([[0, 1, 2, 0], [5, 1, 2, 7], [0, 0, 0, 0]]), "histogram", (0, 1, 3))
    assert list(bins) == ["k/0", "k/1"]
    assert [part.tolist() for part in bins["k/0"]] == [[1, 2], [0, 1, 3]]
    assert [part.tolist() for part in bins["k/1"]] == [[5, 1, 2, 7], [-1, 0, 1, 3, 5]]


def test_counts_that_do_not_fit_their_edges_warn_and_are_kept():
    with pytest.warns(UserWarning, match="'k' has 3 edges, so it needs 4 counts"):
        assert shown(np.array([1, 2]), "histogram", (0, 1, 2)) == {"k/0": 1, "k/1": 2}


@pytest.mark.parametrize(
    "values",
    [[1, 3], [5, 5], [1e30, 1e30], [-1e308, 1e308], [1, 1 + 2e-16], [True, False], [0.1, 0.7]],
)
def test_raw_values_all_land_in_rising_bins(values):
    counts, edges = shown(values, "histogram")["k"]
    assert counts.tolist() == np.histogram(np.array(values, float), edges)[0].tolist()
    assert counts.sum() == 2
    assert (edges[1:] > edges[:-1]).all()


def test_series_is_a_distribution_for_each_element():
    bins = shown(np.array([[NAN, NAN, NAN], [1, 5, NAN], [2, INF, NAN]]), "series")
    assert {name: chart.counts.sum() for name, chart in bins.items()} == {"k/0": 2, "k/1": 2}
    assert bins["k/0"].edges[[0, -1]].tolist() == [1, 2]


def test_series_of_other_things():
    assert shown(["a", "b"]) == shown(np.array(["a", "b"])) == {"k": "a\nb"}
    assert [chart.counts.sum() for chart in shown([[1, 2], [3]]).values()] == [2, 1]
    frames = [np.full((4, 5, 3), 9, np.uint8), np.zeros((2, 2, 3), np.uint8)]
    assert [chart.pixels.shape for chart in shown(frames).values()] == [(4, 5, 3), (2, 2, 3)]
    padded = np.stack([np.full((8, 8, 3), NAN), np.ones((8, 8, 3))])
    assert list(shown(padded, "series")) == ["k/1"]


@pytest.mark.parametrize(
    ("pixel", "dtype", "expected"),
    [
        ([1, 2, 3], np.uint8, [1, 2, 3]),
        ([1, 2, 3, 4], np.uint8, [1, 2, 3, 4]),
        ([7], np.uint8, [7, 7, 7]),
        ([0, 0.2, 1], float, [0, 51, 255]),
        ([0, 20, 200], float, [0, 20, 200]),
        ([-1, -0.6, 1], float, [0, 51, 255]),
        ([NAN, INF, 0.2], float, [0, 255, 51]),
    ],
)
def test_pixels(pixel, dtype, expected):
    assert shown(np.array([[pixel]], dtype), "image")["k"].pixels.tolist() == [[expected]]


def test_heatmap_tells_no_visit_from_few_and_many():
    pixels, caption = shown(np.array([[0, 1], [500_000, 1_000_000]]), "image")["k"]
    never, once, often, most = pixels[::128, ::128].reshape(4, 3).sum(axis=1)
    assert never == 0 < once < often < most
    assert caption == "0 to 1e+06"


@pytest.mark.parametrize("shape", [(5,), (2, 3), (2, 2, 3), (3, 2, 2), (2, 3, 2, 2)])
def test_every_cell_of_any_grid_is_drawn(shape):
    counts = np.arange(np.prod(shape)).reshape(shape)
    pixels = shown(counts, "image")["k"].pixels.reshape(-1, 3)
    colours = {tuple(colour) for colour in pixels.tolist()} - {(255, 255, 255)}
    assert len(colours) == counts.size


def test_user_chooses_curves_one_line_plot_or_an_image():
    values = np.linspace(0, 1, 2048)
    assert len(shown(values, "array")) == 2048
    assert shown(values, "image")["k"].pixels.shape == (32, 2048, 3)
    pixels = shown(values, "line")["k"].pixels.astype(int)
    rows, columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 60)  # the blue line
    assert np.corrcoef(rows, columns)[0, 1] < -0.99


@pytest.fixture
def figures(monkeypatch):
    """The matplotlib figures that become pictures."""
    from jaxmetrics.writers.render import figures

    drawn, picture = [], figures._picture
    monkeypatch.setattr(figures, "_picture", lambda figure: drawn.append(figure) or picture(figure))
    return drawn


def test_line_plot_has_a_line_for_each_row(figures):
    values = np.array([[1, NAN, 3], [4, 5, INF]])
    shown(values, "line")
    np.testing.assert_array_equal([line.get_ydata() for line in figures[0].axes[0].lines], values)


def test_confusion_matrix_has_names_counts_and_a_scale(figures):
    counts, names = np.array([[5, 1], [0, 12_000]]), ("$cat^$", "dog\n\udc80")
    record = Record(0, {"k": counts}, kinds={"k": "confusion"}, labels={"k": names})
    assert list(dict(charts_of(record))) == ["k"]
    axes = figures[0].axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$cat^$", r"dog\n\udc80"]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("predicted", "true")
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "5", (1, 0): "1", (0, 1): "0", (1, 1): "12,000"}
    assert axes.images[0].colorbar.ax.get_ylim() == (0, 12_000)


@pytest.mark.parametrize(("count", "charts"), [(512, 512), (513, 1), (21_841, 1)])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_score_of_very_many_classes_is_one_chart_of_its_distribution(is_named, count, charts):
    scores = np.arange(count, dtype=float)
    if is_named:
        scores = {f"animal/{number}": value for number, value in enumerate(scores.tolist())}
    record = Record(0, {"eval": {"by_class": {"f1": scores}}})
    found = dict(charts_of(record))
    assert len(found) == charts
    if charts == 1:
        assert found["eval/by_class/f1"].counts.sum() == count
    jm.writers.Console(file=(file := io.StringIO())).write(record)
    assert file.getvalue().count("by_class/f1") == 1


def test_many_keys_that_only_share_a_parent_keep_their_curves():
    results = {"standby_class": {"f1": dict.fromkeys(range(600), 1.0)}}
    assert len(dict(charts_of(Record(0, results)))) == 600


@pytest.mark.parametrize("brightest", [1.0, 1.02, 255.0])
def test_a_float_image_is_bright_where_it_is_near_its_top(brightest):
    image = np.zeros((2, 2, 3))
    image[0, 0] = brightest
    assert pictures.draw(image).pixels[:, :, 0].tolist() == [[255, 0], [0, 0]]
