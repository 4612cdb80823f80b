"""Writers that misbehave on purpose."""

import threading
import time


class Calling:
    def __init__(self, write=lambda record: None, close=lambda: None):
        self.write, self.close = write, close


def fail(*_):
    raise OSError("broken")


def steps(memory):
    return [record.step for record in memory.records]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gated:
    """Hangs in `write` until `gate` is set."""

    def __init__(self):
        self.gate, self.steps = threading.Event(), []

    def write(self, record):
        self.gate.wait()
        self.steps.append(record.step)

    def close(self):
        pass
