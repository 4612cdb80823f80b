"""Adapts keys and names to what W&B and MLflow accept.

A name that a tracker would refuse is changed as little as possible. Where that could make two names
equal, a digest of the original is added. A name that was accepted once must stay as it is, or a
resumed run's curves would break in two.
"""

import posixpath
import re

from jaxmetrics.results.text import printable
from jaxmetrics.runs.folders import digest

# What MLflow takes on every platform, as characters to replace and a length in bytes.
# An image's key is restricted further, and becomes part of a long file name.
_METRIC_RULE = re.compile(r"[^\w/. -]"), 250
_ARTIFACT_RULE = re.compile(r"[^\w/. -]", re.ASCII), 120
_EMPTY_PART = re.compile(r"^/|(?<=/)/")
_LONGEST_MLFLOW_RUN = 250  # the width of its column in an SQL store

# W&B drops a row whose own step is earlier than the last, so steps are logged as metrics.
WANDB_STEP = "step"
WANDB_OTHER_STEP = "vs_step"
_RESERVED = re.compile(rf"({WANDB_STEP}|{WANDB_OTHER_STEP}|_step|_runtime|_timestamp|_wandb)_*")
# `define_metric` takes a star for a pattern. A percent sign is escaped only where it must be.
_STAR = re.compile(r"\*|%(?=2A|25)")
_LONGEST_WANDB_GROUP = 128  # its server refuses more
_LONGEST_WANDB_MEDIA = 200  # a file's name has 255 bytes, and W&B adds a step and a hash to the key


def mlflow_metric(key: str) -> str:
    """The name of a metric or a parameter."""
    return _for_mlflow(key, *_METRIC_RULE)


def mlflow_artifact(key: str) -> str:
    """The name of an image, or of a folder of artifacts."""
    return _for_mlflow(key, *_ARTIFACT_RULE)


def mlflow_run(name: str) -> str:
    return name if len(name) <= _LONGEST_MLFLOW_RUN else _marked(name, name, _LONGEST_MLFLOW_RUN)


def wandb_key(key: str, is_media: bool) -> str:
    """The name of a curve, or of an image or a video, which W&B also uses in a file's name."""
    if _RESERVED.fullmatch(key):
        return f"{key}_"
    name = _STAR.sub(lambda match: f"%{ord(match[0]):02X}", printable(key))
    is_too_long = is_media and len(name.encode()) > _LONGEST_WANDB_MEDIA
    return _marked(name, key, _LONGEST_WANDB_MEDIA) if is_too_long else name


def wandb_group(name: str) -> str:
    return name if len(name) <= _LONGEST_WANDB_GROUP else _marked(name, name, _LONGEST_WANDB_GROUP)


def _for_mlflow(key: str, unsafe: re.Pattern[str], longest: int) -> str:
    # MLflow may store a key as a path, which has to lie within the run's folder.
    is_plain_path = posixpath.normpath(key) == key != "." and not key.startswith(("..", "/"))
    if is_plain_path and not unsafe.search(key) and len(key.encode()) <= longest:
        return key
    likeness = key if is_plain_path else _EMPTY_PART.sub("_", key.replace(".", "_"))
    return _marked(unsafe.sub("_", likeness), key, longest)


def _marked(likeness: str, original: str, longest: int) -> str:
    """The likeness and a digest of the original, in at most `longest` bytes."""
    suffix = f"-{digest(original)}"
    return likeness.encode()[: longest - len(suffix)].decode(errors="ignore") + suffix
