"""Aliases for the classes that stored states and loggers name by an earlier place.

A pickle loads a class by importing the module that it names. If you move a class that a pickled
`Metrics`, `Episodes` or logger holds, add its old name here. Nothing is imported until a pickle
asks, and this is the only module that may name the layers above it.
"""

import functools
import pkgutil
import sys
import types
from typing import Any

_MOVED = {
    "core.derived.Derived": "Derived",
    "core.group.Group": "engine.group.Group",
    "core.layout.Entry": "engine.layout.Entry",
    "core.layout.Layout": "engine.layout.Layout",
    "core.metrics.Metrics": "Metrics",
    "core.metrics._Keys": "engine.metrics._Keys",
    "core.packing.Packing": "engine.packing.Packing",
    "core.recipe.Recipe": "engine.recipe.Recipe",
    "core.recipe.Row": "engine.recipe.Row",
    "host.metrics_logger.MetricsLogger": "MetricsLogger",
}


def _moved(module: str, name: str) -> Any:
    if f"{module}.{name}" not in _MOVED:
        raise AttributeError(f"module 'jaxmetrics.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"jaxmetrics.{_MOVED[f'{module}.{name}']}")


for _module in {old.rpartition(".")[0] for old in _MOVED}:
    _alias = sys.modules[f"jaxmetrics.{_module}"] = types.ModuleType(f"jaxmetrics.{_module}")
    vars(_alias)["__getattr__"] = functools.partial(_moved, _module)
