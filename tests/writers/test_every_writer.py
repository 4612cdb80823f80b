"""What must hold in every destination, checked by reading back what it stored."""

import concurrent.futures
import gc
import io
import re
import subprocess
import sys

import numpy as np
import pytest

from jaxmetrics import writers
from jaxmetrics.results.record import Record
from tests.writers import stored
from tests.writers.samples import INF, NAMES, NAN, write_all

DESTINATIONS = {
    "Jsonl": (writers.Jsonl, stored.jsonl_curves),
    "Csv": (writers.Csv, stored.csv_curves),
    "TensorBoard": (writers.TensorBoard, stored.tensorboard_curves),
    "Wandb": (lambda folder: writers.Wandb(dir=folder), stored.wandb_curves),
    "Mlflow": (
        lambda folder: writers.Mlflow(tracking_uri=stored.mlflow_uri(folder)),
        stored.mlflow_curves,
    ),
}
PARAMS = ["Jsonl", "Csv", "TensorBoard"]
PARAMS += [pytest.param(name, marks=pytest.mark.slow) for name in ("Wandb", "Mlflow")]
UNPRINTABLE = ["a\0b", "a\0c", "a\x1b[2J", "a\udc80", "a\udc81"]
RECORDS = [
    Record(20, {"loss": 2.0, "score": NAN, "absent": None, "empty": []}),
    Record(10, {"loss": NAN, "score": 8}),
    Record(3_000_000_000, {"total": 3_000_000_000}),
    Record(2**62 + 1, {"far": 1}),
    Record(30, {name: 100.0 + number for number, name in enumerate(NAMES)}),
    Record(40, {"raw": [1, NAN, 3, INF]}, kinds={"raw": "histogram"}),
    Record(41, {"raw": [NAN]}, kinds={"raw": "histogram"}),
    Record(50, {"high": INF, "low": -INF, "flag": True, "_dropped": {"recent": 3}}),
    Record(60, {"odd": object(), "odder": [{1}, None, 2j], "beside": 1.5}),
    Record(70, {"beside": 2.5} | {key: 200 + number for number, key in enumerate(UNPRINTABLE)}),
    Record(71, {f"p{key}": np.zeros((9, 9, 3), np.uint8) for key in UNPRINTABLE} | {"beside": 3.5}),
    Record(5, {"vs_episodes": {"loss": 0.5}}, origin_step=60),
]


@pytest.fixture(scope="module", params=PARAMS)
def curves(request, tmp_path_factory):
    make, read = DESTINATIONS[request.param]
    folder = tmp_path_factory.mktemp("run") / "logs"
    folder.mkdir()
    writer = make(folder)
    with concurrent.futures.ThreadPoolExecutor(1) as background:
        list(background.map(writer.write, RECORDS))
    writer.close()
    writer.close()
    return read(folder)


def test_steps_and_values_pass_32_bits(curves):
    assert curves["total"] == [(3_000_000_000, 3_000_000_000)]
    assert curves["far"] == [(2**62 + 1, 1)]


def test_late_key_at_an_earlier_step_is_kept(curves):
    assert curves["loss"] == [(20, 2.0)]
    assert curves["score"] == [(10, 8)]


def test_no_data_is_left_out(curves):
    assert not {"absent", "empty"} & set(curves)


def test_names_stay_distinct(curves):
    points = sorted(points for points in curves.values() if points[0][0] == 30)
    assert points == [[(30, 100.0 + number)] for number in range(len(NAMES))]
    assert curves["größe"] == [(30, 103.0)]


def test_non_finite_values_of_a_histogram_are_counted(curves):
    assert curves["_nonfinite/raw"] == [(40, 2), (41, 1)]


def test_infinities_bools_and_dropped_counts_arrive(curves, request):
    most = sys.float_info.max if "Mlflow" in request.node.name else INF  # SQL has no infinity
    keys = ["high", "low", "flag", "_dropped/recent"]
    assert [curves[key] for key in keys] == [[(50, most)], [(50, -most)], [(50, 1)], [(50, 3)]]


def test_unsupported_objects_cost_nothing_else(curves):
    assert curves["beside"][0] == (60, 1.5)


def test_keys_with_control_characters_or_lone_surrogates_are_written(curves):
    assert curves["beside"][1:] == [(70, 2.5), (71, 3.5)]
    found = {key: points for key, points in curves.items() if points[0][0] == 70}
    assert sorted(found.values()) == [[(70, 200 + number)] for number in range(len(UNPRINTABLE))]
    assert all(key.encode() for key in found)


def test_curve_against_another_counter_has_its_own_steps(curves):
    assert curves["vs_episodes/loss"] == [(5, 0.5)]


@pytest.mark.parametrize("name", DESTINATIONS)
def test_writer_that_gets_no_record_creates_nothing(name, tmp_path):
    make = DESTINATIONS[name][0] if name != "Mlflow" else lambda _: writers.Mlflow()
    make(tmp_path / "logs").close()
    assert not list(tmp_path.iterdir())


def test_console_shows_the_same_cases():
    file = io.StringIO()
    write_all(writers.Console(file=file), RECORDS)
    lines = file.getvalue().splitlines()
    assert lines[:3] == [
        "step 20  loss=2",
        "step 10  score=8",
        "step 3,000,000,000  total=3,000,000,000",
    ]
    assert all(f"{name}={100 + number}" in lines[4] for number, name in enumerate(NAMES))
    assert lines[5] == "step 40  raw=histogram of 2"
    assert lines[6].endswith("raw (2) first at step 40")
    assert lines[-3].endswith("beside=1.5")


def test_memory_keeps_the_records_themselves():
    memory = writers.Memory()
    write_all(memory, RECORDS)
    assert list(map(id, memory.records)) == list(map(id, RECORDS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Console", "Jsonl", "Csv", "TensorBoard"])
def test_memory_use_stays_flat(name, tmp_path):
    with open(tmp_path / "console.txt", "w") as file:
        writer = (
            writers.Console(file=file) if name == "Console" else DESTINATIONS[name][0](tmp_path)
        )
        blocks = []
        for steps in (range(100), range(100, 10_100)):
            for step in steps:
                writer.write(Record(step, {"loss": np.float32(step), "_dropped/loss": 1}))
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        writer.close()
    assert blocks[1] - blocks[0] < 1000


@pytest.mark.parametrize(
    ("make", "module", "command"),
    [
        (lambda: writers.TensorBoard("a"), "PIL.Image", "pip install tensorboard pillow"),
        (writers.Wandb, "wandb", "pip install wandb pillow"),
        (writers.Mlflow, "mlflow", "pip install mlflow pillow"),
    ],
)
def test_missing_package_gives_the_install_command(make, module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(command)):
        make()


@pytest.mark.slow
def test_import_loads_no_logger():
    code = "import sys, jaxmetrics.writers, jaxmetrics.analysis.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxmetrics.writers.wandb" in loaded
    assert not {"tensorboard", "wandb", "mlflow", "matplotlib", "rich.live"} & set(loaded)
