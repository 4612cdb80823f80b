"""Writers that misbehave on purpose."""

import threading


class Calling:
    def __init__(self, write=lambda record: None, close=lambda: None):
        self.write, self.close = write, close


def fail(*_):
    raise OSError("broken")


def steps(memory):
    return [record.step for record in memory.records]


class Gated:
    """Hangs in `write` until `gate` is set."""

    def __init__(self):
        self.gate, self.steps = threading.Event(), []

    def write(self, record):
        self.gate.wait()
        self.steps.append(record.step)

    def close(self):
        pass
