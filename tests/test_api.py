"""The names that the manual shows are promised to users, so `data/api.txt` pins them."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmetrics as jm

MODULES = [
    "jaxmetrics",
    *(f"jaxmetrics.{x}" for x in ("episodes", "logs", "protocol", "testing", "writers")),
]


def is_ours(member):
    return (getattr(member, "__module__", None) or "").startswith("jaxmetrics")


def public():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, member = f"{module.__name__}.{name}", getattr(module, name)
            yield path, member
            if inspect.isclass(member):
                for attribute, value in inspect.getmembers(member):
                    is_method = inspect.isroutine(value) and is_ours(value)
                    base = jm.Metric if member is jm.InputMetric else jm.InputMetric
                    inherited = member is not jm.Metric and hasattr(base, attribute)
                    skipped = attribute.startswith("_") or (
                        inherited and issubclass(member, jm.Metric)
                    )
                    if (
                        is_method or (isinstance(value, property) and is_ours(value.fget))
                    ) and not skipped:
                        yield f"{path}.{attribute}", value


def signature(member):
    if not callable(member) or member is jm.Writer:
        return ""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(member).parameters.values()
        if not each.name.startswith("_") and each.name != "self"
    ]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


def lines():
    root = Path(__file__).parents[1]
    pages = [root / "README.md", *(root / "docs").rglob("*.md")]
    text = "".join(page.read_text("utf-8") for page in pages if page.stem != "architecture")
    in_code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    shown = {*re.findall(r"\w+", in_code), "Logger"}  # which `logs.init` returns
    names = ((path, member) for path, member in public() if {*path.split(".")} <= shown)
    return [path + signature(member) for path, member in names]


def test_public_names_and_signatures():
    pinned = (Path(__file__).parent / "data" / "api.txt").read_text().splitlines()
    assert lines() == pinned


def test_every_public_name_has_a_docstring():
    for path, member in public():
        generated = dataclasses.is_dataclass(member) and member.__doc__.startswith(
            member.__name__ + "("
        )
        assert inspect.getdoc(member) and not generated, path


@pytest.mark.slow
def test_importing_starts_no_back_end_and_imports_no_logger():
    program = """
import sys, jax, jaxmetrics, jaxmetrics.logs
assert not {"tensorboard", "wandb", "mlflow", "matplotlib", "PIL"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    print(*lines(), sep="\n")
