import signal
import subprocess
import sys

import numpy as np
import pytest
from rich.text import Text

import jaxmetrics as jm
from jaxmetrics.analysis.cli import main
from jaxmetrics.analysis.status import cells, terminal
from jaxmetrics.analysis.status.progress import Status
from tests.analysis.sweeps import log


@pytest.fixture(autouse=True)
def plain_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def sweep(seeds, folder="runs"):
    with jm.Reporter([jm.writers.Jsonl(folder)]) as reporter:
        for seed in range(seeds):
            results = {"return": seed * 1.5, "loss": np.inf if seed == 2 else 0.25, "lr": 1}
            reporter.write(results, 2000, run=seed)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def follow(monkeypatch, *changes, options=()):
    """Makes one change between each two looks, and then presses Ctrl-C."""
    changes = list(changes)

    class Clock:
        monotonic = staticmethod(terminal.time.monotonic)

        def sleep(_):
            if not changes:
                raise KeyboardInterrupt
            changes.pop(0)()

    monkeypatch.setattr(terminal, "time", Clock)
    assert main(["status", "runs", "--follow", *options]) == 0


def test_problems_come_first_and_then_the_leaders(capsys):
    sweep(11)
    assert main(["status", "runs"]) == 0
    header, _, *rows, direction, summary, problem = words(capsys.readouterr().out)
    assert header == "run state step steps/s silent return loss"
    assert [row.split()[0] for row in rows] == [f"seed_{n}" for n in (2, *range(10, 2, -1), 1, 0)]
    assert rows[0].startswith("seed_2 finished 2,000 - ") and rows[0].endswith(" s 3 inf")
    assert direction == "Sorted by return: higher is better"
    assert summary == "11 runs: 11 finished; 1 with a problem"
    assert problem == "seed_2: loss was non-finite at step 2,000"
    assert main(["status", "runs", "--key", "lr", "--key", "return"]) == 0
    names = [row.split()[0] for row in words(capsys.readouterr().out)[2:-3]]
    assert names == [f"seed_{n}" for n in (2, 0, 1, *range(3, 11))]


def test_where_keys_and_several_step_columns(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("frames,loss\n5,7\n")
    (tmp_path / "b.csv").write_text("iter,loss\n6,3\n")
    (tmp_path / "c.csv").write_text("iter,loss\n6,1\n")
    options = "--step frames --step iter --key loss --where run=a --where run=b"
    assert main(["status", ".", *options.split()]) == 0
    assert words(capsys.readouterr().out)[2:] == [
        "b unknown 6 - - 3",
        "a unknown 5 - - 7",
        "Sorted by loss: lower is better",
        "2 runs",
    ]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("--key perplexity", "ba"),
        ("--key perplexity --higher-is-better", "ab"),
        ("--key h/*/size", "ab"),
        ("--key **/size --lower-is-better", "ba"),
    ],
)
def test_leaders_come_first(capsys, options, order):
    with jm.Reporter([jm.writers.Jsonl("runs")]) as reporter:
        for run, value in {"a": 9, "b": 2}.items():
            results = {"perplexity": {"count": -value, "mean": value}}
            reporter.write(results | {f"h/{n}/size": value for n in (10, 2)}, 1, run=run)
    assert main(["status", "runs", *options.split()]) == 0
    header, _, *rows = words(capsys.readouterr().out)
    assert rows[0][0] + rows[1][0] == order
    assert header.endswith(("perplexity/mean perplexity/count", "h/2/size h/10/size"))


def test_names_stay_text(capsys):
    log("runs/[red]:smile:", {1: np.inf}, key="[/b]\x1b[2J")
    assert main(["status", "runs"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and out.count("[red]:smile:") == out.count(r"[/b]\x1b[2J") == 2


def test_a_pipe_gets_a_line_for_each_change(monkeypatch, capsys):
    changes = [lambda: None, lambda: log("runs/a", {1: 5}), lambda: None]
    changes += [lambda: log("runs/b", {1: 6}), lambda: log("runs/a", {2: np.inf})]
    follow(monkeypatch, *changes)
    waiting, a, b, later = words(capsys.readouterr().out)
    assert waiting == "Waiting. There is no folder runs."
    assert (a, b) == ("a unknown step 1 return=5", "b unknown step 1 return=6")
    assert later.endswith("return=inf return was non-finite at step 2")


@pytest.mark.parametrize("width", [70, 160])
def test_a_terminal_gets_a_table_that_fits(monkeypatch, capsys, width):
    for name, value in {"FORCE_COLOR": 1, "TERM": "xterm", "LINES": 20, "COLUMNS": width}.items():
        monkeypatch.setenv(name, str(value))
    sweep(48, "runs/a_long_name_that_is_folded_in_a_narrow_terminal")
    log("runs/b", {1: 1})
    follow(monkeypatch, options=["--key", "return", "--key", "later"])
    screen = capsys.readouterr().out.split("\x1b[2K")[-1]
    assert len(screen.splitlines()) <= 20
    for text in ("seed_2: loss was", "more", "49 runs", "No run has a curve 'later'"):
        assert text in " ".join(Text.from_ansi(screen).plain.split())


@pytest.mark.slow
def test_ctrl_c_leaves_quietly():
    sweep(1)
    # A shell's background job, which the tests may be, would pass on that Ctrl-C is ignored.
    script = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    script += "runpy.run_module('jaxmetrics', run_name='__main__')"
    command = [sys.executable, "-c", script, "status", "runs", "--follow"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)
    assert first.startswith("seed_0  finished  step 2,000")


@pytest.mark.parametrize("command", ["status", "html"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "There is no folder typo."),
        (["empty"], "empty has no metrics.jsonl"),
        (["runs", "--key", "retrun"], "No run has a curve 'retrun'. Did you mean 'return'?"),
        (["runs", "--where", "sed=1"], "No run has the config entry 'sed'. Did you mean 'seed'?"),
    ],
)
def test_errors_take_one_line(tmp_path, capsys, command, arguments, message):
    sweep(1)
    (tmp_path / "empty").mkdir()
    assert main([command, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jaxmetrics: error: {message}")


@pytest.mark.parametrize(("seconds", "text"), [(119.9, "119 s"), (120, "2 min")])
def test_silence_is_rounded_down_in_every_unit(seconds, text):
    assert cells.silence(Status(None, "open", 1, 1.0, seconds, "", {})) == text
