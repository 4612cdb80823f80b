import pytest

import jaxmetrics as jm


@pytest.fixture
def memory():
    return jm.writers.Memory()


@pytest.fixture
def reporter(memory):
    with jm.Reporter([memory]) as reporter:
        yield reporter


@pytest.fixture
def written(reporter, memory):
    def records():
        reporter.flush()
        return memory.records

    return records
