"""Traces outlast what other libraries do to `logging`. That is global, so each run is a process."""

import pickle
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxmetrics as jm
from jaxmetrics.runs.outcomes import read_outcome

SCRIPT = """
import io, logging, logging.config, sys
from jaxmetrics import logs

FILE = "[loggers]\\nkeys=root\\n[logger_root]\\nhandlers=\\n"
FILE += "[handlers]\\nkeys=\\n[formatters]\\nkeys="
def configure(**config):
    logging.config.dictConfig({"version": 1, **config})

logs.init("dqn", sys.argv[1], pickle=True, tensorboard=True)
train = logs.getLogger("dqn.train")
for step, change in enumerate(
    [
        lambda: configure(disable_existing_loggers=False),
        lambda: (configure(), configure()),
        lambda: configure(loggers={"other": {"level": "ERROR", "handlers": []}}),
        lambda: logging.config.fileConfig(io.StringIO(FILE)),
        lambda: logging.basicConfig(force=True),
        lambda: train.setLevel(logging.INFO),
        logging.disable,
    ]
):
    change()
    logs.trace(step, loss=step)
    train.trace(step, loss=-step)
    if step == 1:
        logs.info("still here")
configure(loggers={"dqn": {"handlers": []}})
try:
    logs.trace(9, loss=9)
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_traces_go_on_after_logging_is_configured_anew(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "still here" in done.stdout and "'dqn' has no handler for traces" in done.stdout
    assert "still here" in (tmp_path / "log.log").read_text()
    steps = list(range(7))
    for name, folder in (("dqn", tmp_path), ("dqn.train", tmp_path / "dqn.train")):
        assert jm.read_run(folder)["loss"][0].tolist() == steps
        assert read_outcome(folder).state == "finished"
        assert [
            each.step for each in EventAccumulator(str(folder)).Reload().Scalars("loss")
        ] == steps
        stored = pickle.loads((tmp_path / f"{name}.pkl").read_bytes())
        assert [each["step"] for each in stored["loss"]] == steps
