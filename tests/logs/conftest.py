import itertools
import time

import pytest

from jaxmetrics import logs

_numbers = itertools.count()


@pytest.fixture
def name():
    """A logger name that no other test has, since loggers live as long as the process."""
    yield f"run{next(_numbers)}"
    logs.close()


@pytest.fixture
def log(name):
    return logs.init(name)


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now
