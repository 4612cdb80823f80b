"""Runs the code that another platform would be given."""

import contextlib

import jax
import pytest

_PLATFORM = jax.make_user_context()  # part of every cache's key, so that no trace is reused


@contextlib.contextmanager
def forms_of(platform):
    """On a GPU, its own forms run there. All others run on the CPU."""

    def chosen(*arguments, default, **forms):
        return forms.get(platform, default)(*arguments)

    device = jax.devices()[0] if platform == "cuda" else jax.devices("cpu")[0]
    with pytest.MonkeyPatch.context() as patch, _PLATFORM(platform), jax.default_device(device):
        patch.setattr(jax.lax, "platform_dependent", chosen)
        yield
