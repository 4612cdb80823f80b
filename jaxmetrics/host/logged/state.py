"""The stored form of a logger: dicts, lists, strings and numbers, apart from logged items."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmetrics.host.logged.book import Book
from jaxmetrics.host.logged.device import decode_recipe, encode_recipe
from jaxmetrics.host.logged.handover import Ledger
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.track import News, Track

FORMAT = "jaxmetrics.MetricsLogger"
VERSION = 1


def encode(book: Book) -> dict[str, Any]:
    book.settle()
    book.ledger.seal(book.tracks, saved=True)
    tracks = book.tracks
    return {
        "format": FORMAT,
        "version": VERSION,
        "keys": {
            key: _encode_settings(track.settings) | _encode_values(track, track.held, track.skipped)
            for key, track in tracks.items()
        },
        # Lists, since checkpoint libraries may sort a dict.
        "unsent": [
            {
                "name": name,
                "keys": {key: _encode_values(tracks[key], *news) for key, news in parcel.items()},
            }
            for name, parcel in book.ledger.unsent.items()
        ],
        "seen": [name for names in book.ledger.seen.values() for name in names],
    }


def decode(state: Any, lock: threading.RLock) -> Book:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(
            f"Expected what MetricsLogger.get_state() returned, but got {state!r:.80}. "
            "States from RLlib cannot be read; carry their totals over with set_value."
        )
    if state.get("version") != VERSION:
        raise ValueError(
            f"This state has format version {state.get('version')!r}, but this release of "
            f"jaxmetrics knows only version {VERSION}. Upgrade jaxmetrics."
        )
    book = Book(lock)
    try:
        book.declare({key: _decode_settings(stored) for key, stored in state["keys"].items()})
        for key, stored in state["keys"].items():
            track = book.tracks[key]
            track.held, track.skipped = _decode_values(track, stored)
        unsent = {
            parcel["name"]: {
                key: _decode_values(book.tracks[key], stored)
                for key, stored in parcel["keys"].items()
            }
            for parcel in state["unsent"]
        }
        book.ledger = Ledger(unsent, state["seen"])
        book.read()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot restore this state ({type(error).__name__}: {error}). The logger is unchanged."
        ) from error
    return book


def _encode_settings(settings: Settings) -> dict[str, Any]:
    recipe = settings.recipe and encode_recipe(settings.recipe)
    return vars(settings) | {"percentiles": list(settings.percentiles), "recipe": recipe}


def _decode_settings(stored: dict[str, Any]) -> Settings:
    return Settings(
        stored["statistic"],
        stored["clear"],
        stored["window"],
        stored["ema_coeff"],
        tuple(stored["percentiles"]),
        stored["recipe"] and decode_recipe(stored["recipe"]),
        stored["throughput"],
    )


def _encode_values(track: Track, part: Any, skipped: Any) -> dict[str, Any]:
    values = None if part is None else track.reducer.encode(part)
    return {"values": values, "nonfinite": np.asarray(skipped).tolist()}


def _decode_values(track: Track, stored: dict[str, Any]) -> News:
    values, skipped = stored["values"], stored["nonfinite"]
    part = None if values is None else track.reducer.decode(values)
    return News(part, np.array(skipped) if np.ndim(skipped) else int(skipped))
