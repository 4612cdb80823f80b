"""Saves and loads a state key by key. `engine/archive.py` has the format."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxmetrics.core import patterns
from jaxmetrics.engine import first_nonfinite
from jaxmetrics.engine.archive import FORMAT, Archive, archived
from jaxmetrics.engine.metrics import (
    Metrics,
    entries_of,
    formulas_of,
    from_groups,
    groups_of,
    layouts_of,
    locating,
)
from jaxmetrics.host import processes
from jaxmetrics.host.results import fetch, require_concrete
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently


def save(path: str | os.PathLike[str], metrics: Metrics) -> None:
    """Writes the state, leading axes included, to one file. A kill leaves the old file whole.

    To resume on any number of devices, save `metrics.combine()` and `split` what `load` returns.
    With several processes, all call this and process 0 writes.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jm.save(f"{folder}/metrics.npz", jm.Metrics().log("loss", 0.5))
    ...     jm.summarize(jm.load(f"{folder}/metrics.npz", like=jm.Metrics({"loss": jm.Mean()})))
    {'loss': 0.5}

    Args:
        path: A file, or an fsspec URL such as `s3://bucket/metrics.npz`. Missing folders are made.
        metrics: The state.
    """
    file = storage.locate(path)
    metrics = _on_host(metrics)
    try:
        if processes.is_first():
            data = archived(groups_of(metrics), np.savez_compressed)
            patiently(file, lambda: storage.replace(file, [data]))
    finally:
        processes.wait_for_all("jaxmetrics.save")


def load(path: str | os.PathLike[str], like: Metrics, *, drop: str | Iterable[str] = ()) -> Metrics:
    """Restores what `save` wrote, key by key. `save` has an example.

    Keys that the file lacks are empty. It raises for a key whose metric has changed, and for one
    that `like` lacks, since a later `log` or `tap` would start that key afresh.

    Args:
        path: A file or an fsspec URL.
        like: A state of which only the declaration is read, so it may be abstract.
        drop: The saved keys that `like` may lack, as one pattern or several, such as `"old/*"`.

    Returns:
        The saved state, with the leading axes that it had and the keys of `like`.
    """
    file = storage.locate(path)
    return _from_archive(patiently(file, file.read_bytes), str(file), like, drop)


def to_checkpoint(metrics: Metrics) -> dict[str, np.ndarray]:
    """The state in the form that `save` uses, as a pytree for orbax or `flax.serialization`.

    With several processes, all call this.

    >>> tree = jm.to_checkpoint(jm.Metrics().log("loss", 0.5))
    >>> like = jm.Metrics({"loss": jm.Mean(), "new": jm.Sum()})
    >>> jm.summarize(jm.from_checkpoint(tree, like))
    {'loss': 0.5, 'new': 0.0}

    Args:
        metrics: The state.

    Returns:
        A dict of one array of bytes, so that its structure is the same for every declaration.
        Its length depends on the declaration and the leading axes, and not on the data.
    """
    # Compressed, its length would depend on the data, and so differ from that of orbax's target.
    return {FORMAT: np.frombuffer(archived(groups_of(_on_host(metrics))), np.uint8)}


def from_checkpoint(
    tree: Mapping[str, Any], like: Metrics, *, drop: str | Iterable[str] = ()
) -> Metrics:
    """Restores what `to_checkpoint` gave, key by key as `load` does.

    Args:
        tree: The restored pytree.
        like: A state of which only the declaration is read.
        drop: The saved keys that `like` may lack.

    Returns:
        The saved state, with the leading axes that it had and the keys of `like`.
    """
    if not isinstance(tree, Mapping) or FORMAT not in tree:
        raise TypeError(f"Expected what jaxmetrics.to_checkpoint gave, but got {tree!r:.80}.")
    return _from_archive(np.asarray(tree[FORMAT]).tobytes(), "the restored tree", like, drop)


def _on_host(metrics: Metrics) -> Metrics:
    """The whole job's state, in NumPy arrays."""
    require_concrete(metrics)
    return fetch(processes.gathered(metrics, 0 if metrics.batch_shape else None))


def _from_archive(data: bytes, path: str, like: Metrics, drop: str | Iterable[str]) -> Metrics:
    declared = entries_of(like)
    archive = Archive.of(data, path)
    stored, batch_shape = archive.keys, archive.batch_shape
    if like.batch_shape not in ((), batch_shape):
        raise ValueError(
            f"{path} has the leading axes {batch_shape}, but like has {like.batch_shape}. Load "
            "into a state without any, then combine() the saved device axis and split() anew."
        )
    if first_nonfinite.PLACE in stored:  # a user's declaration cannot name this key
        like = locating(Metrics().declare(like))
        declared = entries_of(like)
    groups = [archive.restored(layout) for layout in layouts_of(like)]
    unwanted = [drop] if isinstance(drop, str) else list(drop)
    lost = [
        f"{key!r} ({stored[key]['metric']})"
        for key in sorted(stored.keys() - declared.keys())
        if not any(patterns.selects(key, pattern) for pattern in unwanted)
    ]
    if lost:
        raise ValueError(
            f"{path} has {len(lost)} key(s) that like= lacks, such as {', '.join(lost[:8])}. "
            "Declare them there; for keys that a step adds with log or tap, pass the state that "
            "jax.eval_shape gives for the step. To discard their data, name them in drop=."
        )
    return from_groups(groups, formulas_of(like))
