"""What each run is called, and where its files go.

A restarted job must find its folder again, so the name follows from the run and its own config
entries alone. It must also be safe on any file system, and never the same for two different runs.
"""

import collections
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxmetrics.results.record import SEED, RunId, run_id
from jaxmetrics.results.secrets import REDACTED
from jaxmetrics.results.text import printable
from jaxmetrics.runs import configs
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.storage import Location, Url, locate, subfolders

SEED_FOLDER = re.compile(r"seed_-?[0-9]+")

# Characters that some file system refuses or ignores, and the first letter of a name that could
# be taken for a seed's folder, for one of our files or for a TensorBoard event file.
_UNSAFE = re.compile(
    rf"[^\w.=,+@-]|^\.|\.\Z|^(?={SEED_FOLDER.pattern}\Z|metrics\.).|t(?=fevents)", re.IGNORECASE
)
_UNSAFE_IN_CONFIG = re.compile(r"[^\w.+@-]|\A\.|\.\Z|t(?=fevents)|(?<=\Ametrics)\.", re.IGNORECASE)
_NOT_A_STRING = re.compile(r"None|True|False|-?inf|-?[0-9.]+(e[-+][0-9]+)?")
_LONGEST_NAME = 200  # bytes; most file systems stop at 255


class RunFolders:
    """The folder of each run that one writer writes under `root`."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = checked_folder(root)
        self._runs: dict[Location, RunId] = {}

    def of(self, run: RunId) -> Location:
        """A run's folder. Raises if it is that of another run."""
        folder = run_folder(self.root, run)
        stored = self._named_with_secrets.get(run, []) if REDACTED in repr(run) else []
        if len(stored) > 1:
            raise ValueError(
                f"{len(stored)} folders in {self.root} hold the run {run_name(run)}, and their "
                "names differ only in a secret. Move all but the one to go on with elsewhere."
            )
        folder = stored[0] if stored else folder
        configs.check_same_run(folder, self._runs.setdefault(folder, run), run)
        return folder

    @functools.cached_property
    def _named_with_secrets(self) -> dict[RunId, list[Location]]:
        """Stored runs may have a secret in their folder's name, where a new one has `REDACTED`."""
        found = collections.defaultdict(list)
        for folder in patiently(self.root, lambda: subfolders(self.root)):
            with contextlib.suppress(ValueError):  # a damaged config is its own run's problem
                if REDACTED not in folder.name and (stored := configs.read_config(folder)):
                    found[run_id(stored.run, stored.run_config)].append(folder)
        return found


def checked_folder(folder: str | os.PathLike[str]) -> Location:
    """Checks the path before any training is spent. Only the first record creates the folder."""
    path = locate(folder)
    if isinstance(path, Url):
        return path
    path = path.absolute()
    for part in (path, *path.parents):
        if part.is_file():
            raise NotADirectoryError(f"{part} is a file. Give a folder for the writer's files.")
    return path


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """`checked_folder`, for files that cannot go to a store."""
    path = checked_folder(folder)
    if isinstance(path, Url):
        raise ValueError(
            f"{path} is a URL, but this needs a local folder. The Jsonl, Csv and "
            "TensorBoard writers take URLs."
        )
    return path


def run_name(known_as: RunId) -> str:
    """What a run is called where any text will do, such as `ppo,lr=0.0003,seed=0`."""
    return _name(known_as, printable, printable)


def run_folder(folder: Location, known_as: RunId) -> Location:
    """The folder of one run, which is the same after a restart."""
    if known_as == (None, ()):
        return folder
    name = _name(
        known_as, lambda run: _escape(run, _UNSAFE), lambda text: _escape(text, _UNSAFE_IN_CONFIG)
    )
    if not name or len(name.encode()) > _LONGEST_NAME:
        run, config = known_as
        name = f"{name[:40]}~{digest(repr(known_as) if config else str(run))}"
    return folder / name


def digest(name: str) -> str:
    """A short fingerprint that keeps names apart once they have been cut or simplified."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]


def run_digest(known_as: RunId) -> str:
    """A fingerprint of a run, which is the same after a restart."""
    run, config = known_as
    return digest(repr(known_as if config else run))


def _name(known_as: RunId, spell_run: Callable[[str], str], spell: Callable[[str], str]) -> str:
    run, config = known_as
    words = [] if run is None else [spell_run(run) if isinstance(run, str) else f"seed_{run}"]
    for name, value in sorted(config, key=lambda item: item[0] == SEED):
        words.append(f"{spell(name.replace('/', '.'))}={spell(_value(value))}")
    return ",".join(words)


def _value(value: Any) -> str:
    """Quotes only a string that would pass for something else."""
    return repr(value) if isinstance(value, str) and _NOT_A_STRING.fullmatch(value) else str(value)


def _escape(name: str, unsafe: re.Pattern[str]) -> str:
    return unsafe.sub(
        lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass")),
        name,
    )
