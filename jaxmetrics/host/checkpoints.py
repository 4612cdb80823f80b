"""Saves and loads a state key by key, as a NumPy `.npz` archive with a JSON manifest.

Keys with the same metric share their arrays, a row each, so adding one key moves the others. The
manifest therefore says which row of which array belongs to each key, and with which metric. Loading
starts from the empty state of the new declaration, and copies in the rows that it finds.
`docs/formats.md` describes the archive.
"""

import io
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import float_dtype
from jaxmetrics.engine import first_nonfinite
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.layout import Layout
from jaxmetrics.engine.metrics import (
    Metrics,
    entries_of,
    formulas_of,
    from_groups,
    groups_of,
    layouts_of,
    locating,
)
from jaxmetrics.engine.packing import describe
from jaxmetrics.host import processes
from jaxmetrics.host.results import fetch, require_concrete
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently

_FORMAT = "jaxmetrics-checkpoint"
_VERSION = 1
_MANIFEST = "manifest"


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
            data = _archive(metrics, np.savez_compressed)
            patiently(file, lambda: storage.replace(file, [data]))
    finally:
        processes.wait_for_all("jaxmetrics.save")


def load(path: str | os.PathLike[str], like: Metrics) -> Metrics:
    """Restores what `save` wrote, key by key. `save` has an example.

    Keys that the file lacks are empty, keys that `like` lacks are dropped with a warning, and a
    key whose metric has changed raises.

    Args:
        path: A file or an fsspec URL.
        like: A state of which only the declaration is read, so it may be abstract.

    Returns:
        The saved state, with the leading axes that it had and the keys of `like`.
    """
    file = storage.locate(path)
    return _from_archive(patiently(file, file.read_bytes), str(file), like)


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
    return {_FORMAT: np.frombuffer(_archive(_on_host(metrics), np.savez), np.uint8)}


def from_checkpoint(tree: Mapping[str, Any], like: Metrics) -> Metrics:
    """Restores what `to_checkpoint` gave, key by key as `load` does.

    Args:
        tree: The restored pytree.
        like: A state of which only the declaration is read.

    Returns:
        The saved state, with the leading axes that it had and the keys of `like`.
    """
    if not isinstance(tree, Mapping) or _FORMAT not in tree:
        raise TypeError(f"Expected what jaxmetrics.to_checkpoint gave, but got {tree!r:.80}.")
    return _from_archive(np.asarray(tree[_FORMAT]).tobytes(), "the restored tree", like)


def _on_host(metrics: Metrics) -> Metrics:
    """The whole job's state, in NumPy arrays."""
    require_concrete(metrics)
    return fetch(processes.gathered(metrics, 0 if metrics.batch_shape else None))


def _from_archive(data: bytes, path: str, like: Metrics) -> Metrics:
    declared = entries_of(like)
    manifest, members = _read(data, path)
    stored, batch_shape = manifest["keys"], tuple(manifest["batch_shape"])
    if manifest["float"] != float_dtype().name:
        raise ValueError(
            f"{path} holds {manifest['float']} state, but JAX now uses {float_dtype()}. "
            "Set jax_enable_x64 as it was when the file was saved."
        )
    if like.batch_shape not in ((), batch_shape):
        raise ValueError(
            f"{path} has the leading axes {batch_shape}, but like has {like.batch_shape}. Load "
            "into a state without any, then combine() the saved device axis and split() anew."
        )
    if first_nonfinite.PLACE in stored:  # a user's declaration cannot name this key
        like = locating(Metrics().declare(like))
        declared = entries_of(like)
    for key, entry in declared.items():
        if key in stored and stored[key]["metric"] != entry.description:
            raise ValueError(
                f"Key {key!r} was saved as {stored[key]['metric']}, but is now declared as "
                f"{entry.description}. Declare it as it was, or rename it to start afresh."
            )
    if dropped := sorted(stored.keys() - declared.keys()):
        warnings.warn(
            f"Dropped the keys {dropped} of {path}, since the state passed as like= lacks them. "
            "To keep them, declare them there.",
            stacklevel=3,
        )
    groups = (_restored(at, batch_shape, stored, members) for at in layouts_of(like))
    return from_groups(groups, formulas_of(like))


def _archive(metrics: Metrics, savez: Callable[..., None]) -> bytes:
    members: dict[str, Any] = {}
    stored = {}
    for number, group in enumerate(sorted(groups_of(metrics), key=lambda x: x.layout.name)):
        for name, array in group.arrays.items():
            # NumPy's format would lose a dtype such as bfloat16.
            is_native = array.dtype.isbuiltin == 1
            members[f"{number}/{name}"] = array if is_native else array.view(f"u{array.itemsize}")
        for row, entry in enumerate(group.layout.entries):
            stored[entry.key] = {
                "metric": entry.description,
                "state": describe(group.recipe.packing.template),
                "group": number,
                "row": row,
            }
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "float": float_dtype().name,
        "batch_shape": metrics.batch_shape,
        "keys": stored,
        "arrays": list(members),
    }
    members = {_MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8), **members}
    savez(archive := io.BytesIO(), allow_pickle=False, **members)
    return archive.getvalue()


def _read(data: bytes, path: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with io.BytesIO(data) as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            manifest = json.loads(archive[_MANIFEST].tobytes())
            if manifest["format"] != _FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if (version := manifest["version"]) == _VERSION:
                return manifest, {name: archive[name] for name in manifest["arrays"]}
        except Exception as error:  # zipfile, zlib, NumPy and json each raise their own
            raise ValueError(
                f"{path} is not a whole jaxmetrics checkpoint: it is cut short, damaged or from "
                f"another program ({error!r:.100}). Pass a file that jaxmetrics.save wrote."
            ) from error
    raise ValueError(
        f"{path} has checkpoint format {version}, but this release reads format {_VERSION}. "
        "Upgrade jaxmetrics."
    )


def _restored(
    layout: Layout,
    batch_shape: tuple[int, ...],
    stored: dict[str, Any],
    members: dict[str, np.ndarray],
) -> Group:
    empty = fetch(Group.empty(layout).arrays)
    arrays = {name: np.tile(x, batch_shape + (1,) * x.ndim) for name, x in empty.items()}
    axis, fields = len(batch_shape), describe(layout.recipe.packing.template)
    for key in layout.rows.keys() & stored.keys():
        saved = stored[key]
        if saved["state"] != fields:
            raise ValueError(
                f"Key {key!r} was saved with the state {saved['state']}, but {saved['metric']} now "
                f"keeps {fields}. Undo the change to its init(), or rename the key to start afresh."
            )
        for name, array in arrays.items():
            rows = members[f"{saved['group']}/{name}"].view(array.dtype)
            np.moveaxis(array, axis, 0)[layout.rows[key]] = rows.take(saved["row"], axis)
    return Group({name: jnp.asarray(array) for name, array in arrays.items()}, layout)
