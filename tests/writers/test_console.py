import io
import itertools
import re

import numpy as np
import pytest

from jaxmetrics.results.record import Record
from jaxmetrics.writers import Console
from tests.writers.samples import NAN, every_kind, write_all


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def terminal_settings(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


def piped(records, **options):
    file = io.StringIO()
    write_all(Console(file=file, **options), records)
    return file.getvalue().splitlines()


def last_frame(terminal):
    """The words of each line since the screen was last erased."""
    frame = re.sub(r"\x1b\[[?\d;]*\w", "", terminal.getvalue().rpartition("\x1b[2K")[2])
    lines = [" ".join(re.sub("[─━╸╺]", " ", line).split()) for line in frame.splitlines()]
    return [line for line in lines if line]


def on_screen(records, **options):
    terminal = Terminal()
    write_all(Console(file=terminal, **options), records)
    assert terminal.getvalue().endswith("\x1b[?25h"), "the cursor must be shown again"
    return last_frame(terminal)


def test_plain_lines_for_every_kind():
    assert piped([every_kind()], total=40) == [
        "step 10 (25%)  loss=0.1  episode/count=9,007,199,254,740,993  solved=True  peak=-inf  "
        "größe=1.5  note='Infinity'  per_agent=[1 - 3]  recent=[- 4 5]  sizes=histogram of 6  "
        "visits=image 2x3",
        "step 10 (25%)  warning: skipped non-finite or out-of-range values: loss (2) "
        "first at step 10",
    ]


def test_standard_output_is_the_default(capsys):
    write_all(Console(), [Record(1, {"a": 123456.7, "b": 1.23456e-7}, run=2)])
    assert capsys.readouterr().out == "seed_2  step 1  a=123,457  b=1.2346e-07\n"


def test_keys_choose_results_but_never_hide_a_warning():
    results = {"episode": {"return": 1}, "episodes": 2, "loss": 3, "_dropped": {"loss": 4, "b": 0}}
    assert piped([Record(1, results)], keys=["episode"]) == [
        "step 1  episode/return=1",
        "step 1  warning: a full window dropped values: loss (4)",
    ]


def test_stream_that_cannot_encode_a_key():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    write_all(Console(file=file), [Record(1, {"größe": 1})])
    assert file.buffer.getvalue().strip() == rb"step 1  gr\xf6\xdfe=1"


@pytest.mark.parametrize("show", [piped, on_screen])
def test_users_text_is_neither_markup_nor_control_codes(show):
    record = Record(1, {"[red]:smile:\x1b[2J\n": "[b]", "_nonfinite/[i]\x07": 1}, run="[u]\r")
    text = " ".join(show([record]))
    for literal in (r"[red]:smile:\x1b[2J\n", "'[b]'", r"[i]\x07 (1)", r"[u]\r"):
        assert literal in text


@pytest.mark.parametrize("show", [piped, on_screen])
def test_records_on_another_scale_are_passed_over(show):
    records = [Record(10, {"a": 1}), Record(90, {"vs_frames/a": 1}, origin_step=10)]
    assert show(records, total=100) == show(records[:1], total=100)


def test_table_with_progress_warnings_and_old_values():
    records = [
        Record(100, {"loss": 2.0, "return": 7.0, "_nonfinite/loss": 1}, time=0.0),
        Record(300, {"loss": 1.0, "return": NAN, "_nonfinite/loss": 2}, time=20.0),
        Record(250, {"score": 8}, time=21.0),
    ]
    assert on_screen(records, total=1000) == [
        "step 300 of 1,000 30% 0:01:10 left",
        "warning: skipped non-finite or out-of-range values so far: loss (3) first at",
        "step 100",
        "key value",
        "loss 1",
        "return (step 100) 7",
        "score (step 250) 8",
    ]


def test_runs_are_columns_as_far_as_they_fit():
    lines = on_screen([Record(5, {"loss": seed}, run=seed) for seed in range(10)])
    assert lines[1:] == [
        "key " + " ".join(f"seed_{seed}" for seed in range(8)),
        "loss 0 1 2 3 4 5 6 7",
        "No room for 2 more runs.",
    ]


def test_run_that_lags_behind_shows_its_step():
    lines = on_screen([Record(5, {"a": 1}, run=0), Record(9, {"a": 2}, run=1)])
    assert lines == ["step 9", "key seed_0 seed_1", "a (step 5) 1 2"]


def test_long_table_is_whole_at_the_end():
    assert len(on_screen([Record(1, {f"key{n * n}": n for n in range(50)})])) == 52


def test_dumb_terminal_gets_plain_lines(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    terminal = Terminal()
    write_all(Console(file=terminal), [Record(1, {"a": 1})])
    assert terminal.getvalue() == "step 1  a=1\n"


@pytest.mark.parametrize("total", [0, -1, "100", NAN, float("inf")])
def test_bad_total(total):
    with pytest.raises(ValueError, match="total must be"):
        Console(total=total)


def test_warning_names_the_first_step_of_each_key_and_the_earliest_key_first():
    records = [
        Record(10, {"_nonfinite": {"loss": 0, "grad": 1}}, run=1),
        Record(20, {"_nonfinite": {"loss": 5, "grad": 1}}, run=1),
        Record(20, {"_nonfinite": {"grad": 1}}, run=0),
    ]
    assert [line.partition("values: ")[2] for line in piped(records)] == [
        "grad (1) first at step 10",
        "grad (1) first at step 10, loss (5) first at step 20",
        "grad (1) first at step 20",
    ]
    told = "grad (3) first at step 10 of seed_1, loss (5) first at step 20 of seed_1"
    assert told in " ".join(on_screen(records))


def test_throttle_shows_each_runs_last_record_and_loses_no_key_or_count():
    def results(step):
        skipped = {"_nonfinite/loss": 1} if step >= 1500 else {}
        return {"loss": step} | ({"score": 8} if step == 7 else {}) | skipped

    records = [Record(step, results(step), time=step / 100) for step in range(2000)]
    warning = "warning: skipped non-finite or out-of-range values: loss"
    assert piped(
        [*records, Record(1, {"a": 1}, run=0), Record(2, {"a": 2}, run=0)],
        min_seconds=10,
        diagnose=False,
    ) == [
        "step 0  loss=0",
        "step 7  score=8",
        "step 1,000  loss=1,000",
        "step 1,500  loss=1,500",
        f"step 1,500  {warning} (1) first at step 1,500",
        "seed_0  step 1  a=1",
        "step 1,999  loss=1,999",
        f"step 1,999  {warning} (499) first at step 1,500",
        "seed_0  step 2  a=2",
    ]


def test_lanes_of_a_sweep_are_named_by_their_config():
    records = [Record(1, {"a": lr}, run="ppo", run_config={"seed": 0, "lr": lr}) for lr in (1, 2)]
    assert piped(records)[1] == "ppo,lr=2,seed=0  step 1  a=2"
    assert on_screen(records)[1:] == ["key ppo,lr=1,seed=0 ppo,lr=2,seed=0", "a 1 2"]


LAYERS = np.array([3.0, 9, 4, 0.5, NAN, 5, 6, 7, 8, 2, 50, 1])


@pytest.mark.parametrize("show", [piped, on_screen])
def test_layers_are_shown_by_their_extremes(show):
    unrolled = {f"h/{layer + 1}/norm": value for layer, value in enumerate(LAYERS.tolist())}
    text = " ".join(show([Record(1, {"scanned": LAYERS} | unrolled)])).replace("=", " ")
    assert "scanned min 0.5 at 3, median 5, max 50 at 10" in text
    assert "h/*/norm min 0.5 at 4, median 5, max 50 at 11" in text


@pytest.mark.parametrize("show", [piped, on_screen])
def test_numbers_in_keys_sort_as_numbers(show):
    text = " ".join(show([Record(1, {"top1": 0.5, "top10": 0.5, "top5": 0.5})]))
    assert re.findall(r"top\d+", text) == ["top1", "top5", "top10"]


def instrumented():
    paths = ["", "head/", "blocks/", "blocks/mlp/", "blocks/mlp/up/", "blocks/attention/"]
    results = {"loss": 2.0}
    for path, end, part in itertools.product(paths, ["output", "output_grad"], ["rms", "zeros"]):
        results[f"model/{path}{end}/{part}"] = LAYERS if "blocks" in path else 1.0
    return Record(1, results)


def keys_shown(record, **options):
    return re.findall(r"  (\S+)=", piped([record], **options)[0])


def test_an_instrumented_model_is_cut_down_to_its_blocks():
    assert keys_shown(instrumented()) == [
        "loss",
        "model/blocks/output/rms",
        "model/blocks/output_grad/rms",
        "model/**",
    ]
    assert piped([instrumented()])[0].endswith("model/**=22 more, not shown")
    assert len(keys_shown(instrumented(), keys="**")) == 25


def test_keys_take_patterns():
    assert keys_shown(instrumented(), keys=["lo*", "**/mlp/*_grad", "model/*/up"]) == [
        "loss",
        "model/blocks/mlp/output_grad/rms",
        "model/blocks/mlp/output_grad/zeros",
    ]


def layers_that_grow(*layers):
    """Each grows a hundredfold, ten steps after the one before."""
    sizes = np.ones((100, 12))
    for number, layer in enumerate(layers):
        sizes[30 + 10 * number :, layer] = 100
    return [Record(step, {"a": 1, "h/rms": row}, run="[b]") for step, row in enumerate(sizes)]


def test_a_finding_is_told_at_once_whatever_is_held_back():
    lines = piped(layers_that_grow(7), keys="a", min_seconds=60)
    assert lines[2] == (
        "[b]  step 32  warning: h grew 100 times in layer 7 by step 32, "
        "while the other layers did not"
    )
    assert "warning" not in " ".join(lines[3:])
    assert "warning" not in " ".join(piped(layers_that_grow(7), diagnose=False))


def test_the_table_keeps_the_first_findings_and_the_newest():
    text = " ".join(on_screen(layers_that_grow(1, 3, 5, 7, 9, 11), keys="a"))
    told = re.findall(r"(warning ?\d*): \[b\]: h grew 100 times in layer (\d+)", text)
    assert told == [("warning", "1"), ("warning", "3"), ("warning", "5"), ("warning 6", "11")]
