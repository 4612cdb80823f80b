import io
import json
import re
import subprocess
import sys
import time
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util import tensor_util

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers import TensorBoard
from tests.writers.samples import INF, NAMES, NAN, VIDEO, every_kind, frames_of, write_all
from tests.writers.stored import tensorboard_curves, tensorboard_events


def as_dashboard_sees(folder, tag):
    events = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    plugin = events.SummaryMetadata(tag).plugin_data.plugin_name
    return plugin, [tensor_util.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)]


def test_each_kind_reaches_its_dashboard(tmp_path):
    write_all(TensorBoard(tmp_path), [every_kind()])
    events = tensorboard_events(tmp_path)
    tags = events.Tags()
    assert (tags["histograms"], tags["images"]) == (["recent", "sizes"], ["visits"])
    assert [tag for tag in tags["scalars"] if "agent" in tag] == ["per_agent/0", "per_agent/2"]
    assert events.Scalars("loss")[0].wall_time == every_kind().time


def test_keys_are_verbatim(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(1, dict.fromkeys(NAMES, 1))])
    assert list(tensorboard_curves(tmp_path)) == NAMES


def test_numbers_are_rounded_to_float32(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(1, {"count": 2**24 + 1, "huge": 1e300})])
    assert tensorboard_curves(tmp_path) == {"count": [(1, 2**24)], "huge": [(1, INF)]}


def test_histogram_bins_keep_their_place(tmp_path):
    settings = {"kinds": {"h": "histogram"}, "edges": {"h": (0.0, 1.0, 2.0, 4.0)}}
    counts = [[0, 0, 3, 0, 0], [1, 0, 0, 2, 5]]
    records = [Record(step, {"h": np.array(row)}, **settings) for step, row in enumerate(counts)]
    write_all(TensorBoard(tmp_path), records)
    plugin, (inner, outer) = as_dashboard_sees(tmp_path, "h")
    assert plugin == "histograms"
    assert inner.tolist() == [[1, 2, 3]]
    assert outer.tolist() == [[-1, 0, 1], [0, 1, 0], [1, 2, 0], [2, 4, 2], [4, 6, 5]]


def test_raw_values_are_binned(tmp_path):
    values = [[1, NAN, 3, INF], [NAN]]
    records = [Record(n, {"h": raw}, kinds={"h": "histogram"}) for n, raw in enumerate(values)]
    write_all(TensorBoard(tmp_path), records)
    (event,) = tensorboard_events(tmp_path).Histograms("h")
    histogram = event.histogram_value
    assert (histogram.min, histogram.max, sum(histogram.bucket)) == (1, 3, 2)


def test_pixels_come_back_unchanged(tmp_path):
    frame = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    write_all(TensorBoard(tmp_path), [Record(1, {"frame": frame})])
    (image,) = tensorboard_events(tmp_path).Images("frame")
    assert (image.height, image.width) == (6, 9)
    np.testing.assert_array_equal(Image.open(io.BytesIO(image.encoded_image_string)), frame)


def test_text_is_not_rendered_as_markdown(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(1, {"note": "*a* <b>\n\n# ![c](d)"})])
    plugin, (text,) = as_dashboard_sees(tmp_path, "note")
    assert plugin == "text"
    html = plugin_util.markdown_to_safe_html(text.item())
    assert html == "<pre><code>*a* &lt;b&gt;\n\n# ![c](d)\n</code></pre>"


def test_resume_leaves_other_programs_files_alone(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(50, {"theirs": 1})])
    (path,) = tmp_path.iterdir()
    path.rename(path.with_suffix(""))
    write_all(TensorBoard(tmp_path, resume_step=10), [Record(20, {"ours": 2})])
    assert tensorboard_curves(tmp_path) == {"theirs": [(50, 1)], "ours": [(20, 2)]}


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_video_is_an_animation_of_its_frames(tmp_path, channels):
    video = VIDEO[..., [0, 1, 2, 0][:channels]]
    write_all(TensorBoard(tmp_path, fps=10), [Record(1, {"rollout": video})])
    (image,) = tensorboard_events(tmp_path).Images("rollout")
    frames, milliseconds = frames_of(image.encoded_image_string)
    np.testing.assert_array_equal(frames, VIDEO[..., [0, 0, 0]] if channels == 1 else VIDEO)
    assert milliseconds == 100


def test_each_lane_has_its_own_hparams(tmp_path):
    job = {"opt/name": "adam\udc80", "layers": [64, 64], "clip": None, "tied": True}
    records = [Record(1, {"a": 1}, config=job, run_config={"lr": lr}) for lr in (0.1, 3e-4)]
    write_all(TensorBoard(tmp_path), records * 2)
    trials = set()
    for lr in (0.1, 3e-4):
        events = plugin_event_accumulator.EventAccumulator(str(tmp_path / f"lr={lr}")).Reload()
        (content,) = events.PluginTagToContent("hparams").values()
        session = metadata.parse_session_start_info_plugin_data(content)
        values = {name: value.ListFields()[0][1] for name, value in session.hparams.items()}
        texts = {"opt/name": r"adam\udc80", "layers": "[64, 64]", "clip": "null"}
        assert values == texts | {"tied": True, "lr": lr}
        trials.add(session.group_name)
    assert len(trials) == 2


def test_key_that_goes_back_in_steps_is_kept_and_warned_of(tmp_path):
    steps = [10, 30, 40, 20, 50]
    with pytest.warns(UserWarning, match="'a' goes back from step 40 to 20.*load_fast=false"):
        write_all(TensorBoard(tmp_path), [Record(step, {"a": 1}) for step in steps])
    assert tensorboard_curves(tmp_path) == {"a": [(step, 1) for step in steps]}


LAYERS = {
    "hidden": np.where(np.arange(12) == 11, NAN, np.arange(12.0)),
    **{f"h/{layer}/a.b/rms": layer for layer in (10, 20, 30)},
    **{f"{name}/rms": 1 for name in ("linear", "linear_1", "linear_2")},
    "h/10/a+b/rms": 0,
    "hidden_size": 8,
}


@pytest.mark.end_to_end
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_custom_scalars_has_a_chart_of_each_layered_quantity(tmp_path, load_fast):
    later = {"hidden": np.ones(12), "eval/f1": np.ones(3)}
    write_all(TensorBoard(tmp_path), [Record(1, LAYERS), Record(2, later), Record(3, later)])
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={tmp_path}"]
    command += ["--host=127.0.0.1", "--port=0", f"--load_fast={load_fast}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(re.search(r"http://\S+", x)[0] for x in server.stderr if "CTRL+C" in x)

            def get(route, **query):
                url = f"{address}data/plugin/custom_scalars/{route}?{urlencode(query)}"
                with build_opener(ProxyHandler({})).open(url) as response:
                    return json.load(response)

            deadline = time.monotonic() + 60
            while "eval/f1" not in str(layout := get("layout")) and time.monotonic() < deadline:
                time.sleep(0.1)
            charts = {
                chart["title"]: set(get("scalars", run=".", tag=tag)["tag_to_events"])
                for category in layout["category"]
                for chart in category["chart"]
                for tag in chart["multiline"]["tag"]
            }
        finally:
            server.terminate()
    assert charts == {
        "hidden": {f"hidden/{layer}" for layer in range(12)},
        "h/*/a.b/rms": {"h/10/a.b/rms", "h/20/a.b/rms", "h/30/a.b/rms"},
        "linear_*/rms": {"linear/rms", "linear_1/rms", "linear_2/rms"},
        "eval/f1": {"eval/f1/0", "eval/f1/1", "eval/f1/2"},
    }


def test_the_layout_is_written_once_and_is_no_curve(tmp_path):
    write_all(TensorBoard(tmp_path), [Record(step, LAYERS) for step in range(3)])
    assert len(tensorboard_events(tmp_path).Tensors("custom_scalars__config__")) == 1
    assert set(jm.read_run(tmp_path)) == set(tensorboard_curves(tmp_path))
