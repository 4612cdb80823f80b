"""Our JSON Lines format, which keeps every kind of result: one line for each record."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar

import numpy as np

from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Record
from jaxmetrics.results.writable import is_text, results_of
from jaxmetrics.runs import resuming
from jaxmetrics.runs.formats import array_files
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.storage import Location, NewerFormatError

FILE_NAME = "metrics.jsonl"
VERSION = 2  # only for lines with `files`, so that older readers can read all the others

_BY_KEY = ("results", "texts", "files", "kinds", "edges", "labels")
_START = b'{"version":'
_SPELLINGS = {None: math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_DAMAGE = AttributeError, KeyError, TypeError, ValueError
LINES_AT_ONCE = 256  # their objects stay in the cache, and an array's own cost is shared

Line = dict[str, Any]  # as JSON has it
_Read = TypeVar("_Read")


def dumps(value: Any) -> str:
    """Compact, standard JSON."""
    return json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def to_json(value: Any) -> Any:
    """Numbers as nested lists. JSON has no NaN or inf, so those become null and strings."""
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else ("Infinity" if value > 0 else "-Infinity")
    return value


def append(log: LogFile, record: Record) -> None:
    """Adds a record's line. Large arrays go to files of their own."""
    line: dict[str, Any] = {"version": 1, "step": int(record.step)}
    if record.origin_step is not None:
        line["origin_step"] = int(record.origin_step)
    line |= {"time": float(record.time), "results": {}}
    for key, (value, kind, edges, labels) in results_of(record):
        if kind == "scalar":
            line["results"][key] = to_json(value)
            continue
        field = "texts" if is_text(value) else "results"
        is_array = field == "results" and isinstance(value, np.ndarray | list)
        if is_array and array_files.is_large(kind, value):
            line.setdefault("files", {})[key] = array_files.attach_array(log, value)
            line["version"] = VERSION
        else:
            # Texts have their own field, so that none is ever mistaken for an infinity.
            line.setdefault(field, {})[key] = to_json(value)
        if kind != "text":
            line.setdefault("kinds", {})[key] = kind
        if edges:
            line.setdefault("edges", {})[key] = to_json(edges)
        if labels:
            line.setdefault("labels", {})[key] = labels
    log.append(f"{dumps(line)}\n".encode(errors="backslashreplace"))


def objects(lines: Mapping[int, bytes], path: Location) -> dict[int, Line]:
    """The JSON object on each line that is not blank, by line number, in any tool's log."""
    with contextlib.suppress(ValueError):  # one call for all lines is much faster
        found = json.loads(b"[" + b",".join(lines.values()) + b"]")
        if len(found) == len(lines) and set(map(type, found)) <= {dict}:
            return dict(zip(lines, found, strict=True))
    parsed = {}
    for number, data in lines.items():
        if not is_blank(data):
            with _naming(number, path):
                parsed[number] = json.loads(data.decode("utf-8-sig"))
                if not isinstance(parsed[number], dict):
                    raise ValueError("expected a JSON object")
    return parsed


def decode(
    lines: Mapping[int, bytes], path: Location, read: Callable[[list[Line]], _Read]
) -> _Read:
    """What `read` makes of some of our lines. A ValueError names the first that is no record."""
    try:
        return read(_checked(list(objects(lines, path).values())))
    except _DAMAGE:
        for number, data in lines.items():
            for line in objects({number: data}, path).values():
                version = line.get("version")
                if type(version) is int and version > VERSION:
                    raise NewerFormatError(f"Line {number} of {path}", version, VERSION) from None
                with _naming(number, path):
                    read(_checked([line]))
        raise


def _checked(lines: list[Line]) -> list[Line]:
    for name, kind in (("version", int), ("step", int), ("results", dict)):
        _require(lines, name, kind)
    _require(lines, "origin_step", int, default=0)
    if any(line["version"] > VERSION for line in lines):
        raise ValueError("it has a newer format")
    return lines


def _require(lines: list[Line], name: str, kind: type, default: object = None) -> None:
    for line in lines:
        if type(line.get(name, default)) is not kind:
            found = repr(line[name]) if name in line else "nothing"
            expected = "an integer" if kind is int else "an object"
            raise ValueError(f"expected {expected} for {name!r}, but found {found}")


@contextlib.contextmanager
def _naming(number: int, path: Location) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # The line may be a good record that another program has rewritten, so never say "delete".
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(
            f"Line {number} of {path} is damaged or was rewritten ({cause}). Each line must be one "
            "record in UTF-8 JSON. Repair this line."
        ) from error


def is_blank(data: bytes) -> bool:
    """Whether a line has nothing to read."""
    return not data.decode("utf-8-sig", errors="replace").strip()


def is_torn(data: bytes, *, start: bytes = _START) -> bool:
    """Whether a line's writing was cut short. A whole line would begin with `start`."""
    written = data.rstrip(b"\0")  # what some file systems leave after a power cut
    if data.endswith(b"\n") or not start.startswith(written[: len(start)]):
        return False
    try:
        json.JSONDecoder().raw_decode(written.decode(errors="replace"))
    except json.JSONDecodeError:
        return True
    return False


def is_ours(first_line: bytes) -> bool:
    """Whether the `Jsonl` writer wrote a log, judging by its first line that is not blank."""
    try:
        names = list(json.loads(first_line.decode("utf-8-sig")))
    except (TypeError, ValueError):
        return first_line.startswith(_START)
    return names == ["version"] or ("version" in names and "results" in names)


def file_name() -> str:
    return FILE_NAME


def prepare(log: LogFile) -> resuming.Reached:
    reached = resuming.repaired(files_of(log))
    with log.open() as file:
        file.seek(max(0, log.size - 1))
        if file.read() not in (b"", b"\n"):
            log.append(b"\n")
    return reached


def files_of(log: LogFile) -> list[resuming.StoredFile]:
    return [resuming.text_file(log, pieces)]


def pieces(file: BinaryIO, path: Location) -> Iterator[resuming.Piece]:
    """The lines of a log. Raises if a later release or another program wrote it."""
    has_ours = has_others = False

    def piece(data: bytes, lines: list[Line]) -> resuming.Piece:
        if not lines:
            return resuming.Piece(data, resuming.KEEP)
        (line,) = lines
        step = line["origin_step" if "origin_step" in line else "step"]
        keys = [*line["results"], *line.get("texts", ()), *line.get("files", ())]
        return resuming.Piece(data, step, keys, functools.partial(_with_only, line))

    for number, data in enumerate(file, 1):
        whole = data if data.endswith(b"\n") else data + b"\n"
        try:
            found = decode({number: data}, path, functools.partial(piece, whole))
            has_ours |= found.step != resuming.KEEP
        except NewerFormatError:
            raise
        except ValueError:
            # Old damage must not stop new records. It stays, for `read_run` to point out.
            has_others |= not is_torn(data)
            found = resuming.Piece(whole, resuming.TORN if is_torn(data) else resuming.KEEP)
        yield found
    if has_others and not has_ours:
        raise ValueError(
            f"{path} has no line with the fields version, step and results, so another program "
            "wrote it. Move it away, or use another folder."
        )


def _with_only(line: Line, keys: Collection[str]) -> bytes:
    cut = {name: {k: x for k, x in line.get(name, {}).items() if k in keys} for name in _BY_KEY}
    fields = {name: x for name, x in (line | cut).items() if x != {} or name == "results"}
    return f"{dumps(fields)}\n".encode(errors="backslashreplace")


def results_in(line: Line, folder: Location | None) -> Iterator[tuple[str, Result]]:
    """The inverse of `append`. Large arrays come from the run's `folder`, or else are left out."""
    for name in _BY_KEY:
        _require([line], name, dict, default={})
    results, texts, files, kinds, edges, labels = (line.get(name, {}) for name in _BY_KEY)
    values = {key: from_json(key, value) for key, value in results.items()}
    if folder is not None:
        values |= {key: array_files.read(folder, name) for key, name in files.items()}
    for key, value in values.items():
        kind = kinds.get(key, "scalar" if isinstance(value, int | float) else "series")
        if not (isinstance(value, float) and math.isnan(value)):
            its_edges = tuple(np.ravel(from_json(key, edges[key]))) if key in edges else ()
            yield key, Result(value, kind, its_edges, tuple(labels.get(key, ())))
    for key, text in texts.items():
        if not isinstance(text, str | list):
            raise ValueError(f"expected a text for {key!r}, but found {text!r}")
        yield key, Result(text, kinds.get(key, "text"), (), tuple(labels.get(key, ())))


def from_json(key: str, value: Any) -> Any:
    """A number, an array, or a list of arrays that differ in shape."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, list):
        with contextlib.suppress(ValueError):
            if (array := np.array(value)).dtype.kind in "biuf":  # the usual case, with no NaN
                return array
        items = [from_json(key, item) for item in value]
        try:
            return np.array(items)
        except ValueError:
            return items
    if isinstance(value, dict) or value not in _SPELLINGS:
        raise ValueError(f"expected numbers for {key!r}, but found {value!r}")
    return _SPELLINGS[value]
