"""Where each run's files go."""

import hashlib
import os
import re
from pathlib import Path

SEED_FOLDER = re.compile(r"seed_-?[0-9]+")

# Characters that some file system refuses or ignores, and the first letter of a name that could
# be taken for a seed's folder, for one of our files or for a TensorBoard event file.
_UNSAFE = re.compile(
    rf"[^\w.=,+@-]|^\.|\.\Z|^(?={SEED_FOLDER.pattern}\Z|metrics\.).|t(?=fevents)", re.IGNORECASE
)
_LONGEST_NAME = 200  # bytes; most file systems stop at 255


def output_folder(folder: str | os.PathLike[str]) -> Path:
    """Checks the path before any training is spent. Only the first record creates the folder."""
    if "://" in os.fspath(folder):
        raise ValueError(f"{folder!r} is a URL, but writers need a local or mounted folder.")
    path = Path(folder).expanduser().absolute()
    for part in (path, *path.parents):
        if part.is_file():
            raise NotADirectoryError(f"{part} is a file. Give a folder for the writer's files.")
    return path


def run_name(run: int | str) -> str:
    """What a run is called where any text will do."""
    return run if isinstance(run, str) else f"seed_{run}"


def run_folder(folder: Path, run: int | str | None) -> Path:
    """The folder of one run, created if need be. Distinct runs get distinct folders."""
    if run is not None:
        folder /= _escape(run) if isinstance(run, str) else run_name(run)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(name: str) -> str:
    """A short fingerprint that keeps names apart once they have been cut or simplified."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]


def _escape(name: str) -> str:
    escaped = _UNSAFE.sub(
        lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass")),
        name,
    )
    if not escaped or len(escaped.encode()) > _LONGEST_NAME:
        return f"{escaped[:40]}~{digest(name)}"
    return escaped
