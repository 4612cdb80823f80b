"""The checkpoint format: a NumPy `.npz` archive with a JSON manifest, as in `docs/formats.md`.

Keys with the same metric share their arrays, a row each, so adding one key moves the others. The
manifest therefore says which row of which array belongs to each key, and with which metric. Loading
starts from the empty state of the new declaration, and copies in the rows that it finds.
"""

import io
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import float_dtype
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.layout import Layout
from jaxmetrics.engine.packing import describe

FORMAT = "jaxmetrics-checkpoint"
_VERSION = 1
_MANIFEST = "manifest"


def archived(groups: Sequence[Group], savez: Callable[..., None] = np.savez) -> bytes:
    """The archive of a state's groups. It waits for their arrays."""
    members: dict[str, np.ndarray] = {}
    stored = {}
    for number, group in enumerate(sorted(groups, key=lambda each: each.layout.name)):
        for name, array in jax.tree.map(np.asarray, group.arrays).items():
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
        "format": FORMAT,
        "version": _VERSION,
        "float": groups[0].recipe.dtype.name,
        "batch_shape": groups[0].batch_shape,
        "keys": stored,
        "arrays": list(members),
    }
    members = {_MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8), **members}
    file = io.BytesIO()
    savez(file, allow_pickle=False, **members)
    return file.getvalue()


def check_float(name: str, stored: str) -> None:
    if stored != float_dtype().name:
        raise ValueError(
            f"{name} holds {stored} state, but JAX now uses {float_dtype()}. "
            "Set jax_enable_x64 as it was when the file was saved."
        )


class Archive(NamedTuple):
    """An opened checkpoint."""

    keys: dict[str, dict[str, Any]]  # the manifest's entry for each key
    batch_shape: tuple[int, ...]
    members: dict[str, np.ndarray]

    @classmethod
    def of(cls, data: bytes, name: str) -> Self:
        """Raises for an archive that this program cannot read. Errors call it by `name`."""
        try:
            file = np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False)
            manifest = json.loads(file[_MANIFEST].tobytes())
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            is_known = manifest["version"] == _VERSION
            members = {member: file[member] for member in manifest["arrays"]} if is_known else {}
        except Exception as error:  # zipfile, zlib, NumPy and json each raise their own
            raise ValueError(
                f"{name} is not a whole jaxmetrics checkpoint: it is cut short, damaged or from "
                f"another program ({error!r:.100}). Pass a file that jaxmetrics.save wrote."
            ) from error
        if not is_known:
            raise ValueError(
                f"{name} has checkpoint format {manifest['version']}, but this release reads "
                f"format {_VERSION}. Upgrade jaxmetrics."
            )
        check_float(name, manifest["float"])
        return cls(manifest["keys"], tuple(manifest["batch_shape"]), members)

    def restored(self, layout: Layout) -> Group:
        """The group of these keys, in which those that the archive lacks are empty."""
        empty = jax.device_get(Group.empty(layout).arrays)
        arrays = {name: np.tile(x, self.batch_shape + (1,) * x.ndim) for name, x in empty.items()}
        axis, fields = len(self.batch_shape), describe(layout.recipe.packing.template)
        for row, entry in enumerate(layout.entries):
            saved = self.keys.get(entry.key)
            if saved is None:
                continue
            if saved["metric"] != entry.description:
                raise ValueError(
                    f"Key {entry.key!r} was saved as {saved['metric']}, but is now declared as "
                    f"{entry.description}. Declare it as it was, or rename it to start afresh."
                )
            if saved["state"] != fields:
                raise ValueError(
                    f"Key {entry.key!r} was saved with the state {saved['state']}, but "
                    f"{saved['metric']} now keeps {fields}. Undo the change to its init(), or "
                    "rename the key to start afresh."
                )
            for name, array in arrays.items():
                rows = self.members[f"{saved['group']}/{name}"].view(array.dtype)
                np.moveaxis(array, axis, 0)[row] = rows.take(saved["row"], axis)
        return Group({name: jnp.asarray(array) for name, array in arrays.items()}, layout)
