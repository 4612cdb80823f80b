import gc

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the packages that the tests import


@pytest.fixture
def compiles():
    """A list that gains an item for each program that XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("/backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(1)
    assert events, "JAX has renamed the event"
    events.clear()
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
