"""Draws grids of numbers and arrays of pixels as 8-bit pictures, and encodes videos."""

import io
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics._extras import require

# From dark blue to yellow, growing lighter all the way.
_RAMP = np.array([[45, 35, 125], [35, 120, 160], [70, 190, 120], [250, 235, 60]])
_NO_DATA = (128, 128, 128)
_NEVER_VISITED = (0, 0, 0)
_SMALLEST_SIDE = 256  # viewers blur a picture that they have to enlarge
_THINNEST_SIDE = 32
_MOST_FPS = 50  # browsers slow a faster GIF down to 10
_PALETTE_SIZE = 256


class Picture(NamedTuple):
    """Pixels as `uint8[height, width, 3 or 4]`, and for a heatmap the range of its colours."""

    pixels: np.ndarray
    caption: str | None = None


class Video(NamedTuple):
    """Frames as `uint8[time, height, width, 1, 3 or 4]`."""

    frames: np.ndarray

    def gif(self, fps: float) -> bytes:
        """A GIF, which needs no ffmpeg. A frame of at most 256 colours keeps them exactly."""
        pillow = require("PIL.Image", install="pillow", purpose="A video")
        rgb = np.broadcast_to(self.frames[..., :3], (*self.frames.shape[:3], 3))

        def paletted(frame: np.ndarray) -> Any:
            image = pillow.fromarray(frame)
            exact = image.getcolors(_PALETTE_SIZE)
            return image.quantize(
                method=pillow.Quantize.MEDIANCUT if exact else pillow.Quantize.FASTOCTREE
            )

        file, images = io.BytesIO(), map(paletted, rgb)
        duration = 10 * round(100 / fps)  # GIF counts in hundredths of a second
        next(images).save(
            file, "gif", save_all=True, append_images=images, duration=duration, loop=0
        )
        return file.getvalue()


def checked_fps(fps: float) -> float:
    """The setting, if a GIF can keep it."""
    if not (isinstance(fps, float | numbers.Real) and 0.01 <= fps <= _MOST_FPS):
        raise ValueError(f"fps must be from 0.01 to {_MOST_FPS}, but got {fps!r}.")
    return float(fps)


def draw(array: np.ndarray) -> Picture:
    """One picture of an array of any rank. Leading axes are laid out as tiles."""
    has_channels = array.ndim >= 3 and array.shape[-1] in (1, 3, 4)
    if has_channels and (array.dtype == np.uint8 or array.dtype.kind == "f"):
        return Picture(_tile(_pixels(array)))
    if array.ndim == 2 and array.dtype == np.uint8:
        return Picture(_pixels(array[..., None]))
    return _heatmap(np.atleast_2d(array))


def _pixels(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        low, high = _finite_range(array)
        if low >= 0 and high <= 255:
            # A decoder may overshoot 1 a little, which must not make its picture black.
            low, high = 0, (max(high, 1) if high < 16 else 255)
        array = np.rint(255 * _share(array, low, high)).astype(np.uint8)
    return array.repeat(3, axis=-1) if array.shape[-1] == 1 else array


def _heatmap(grid: np.ndarray) -> Picture:
    low, high = _finite_range(grid)
    is_counts = grid.dtype.kind != "f" and low >= 0
    if is_counts:
        low = 0
    share, stops = _share(grid, low, high), np.linspace(0, 1, len(_RAMP))
    colours = np.stack([np.interp(share, stops, channel) for channel in _RAMP.T], axis=-1)
    colours[np.isnan(grid)] = _NO_DATA
    if is_counts:
        # Otherwise one visit in a million would look like none.
        colours[grid == 0] = _NEVER_VISITED
    pixels = _tile(np.rint(colours).astype(np.uint8))
    zoom = math.ceil(_SMALLEST_SIDE / max(pixels.shape[:2]))
    # A single long row would be a line too thin to see.
    down, across = (max(zoom, math.ceil(_THINNEST_SIDE / side)) for side in pixels.shape[:2])
    return Picture(pixels.repeat(down, axis=0).repeat(across, axis=1), f"{low:.6g} to {high:.6g}")


def _finite_range(array: np.ndarray) -> tuple[float, float]:
    finite = array[np.isfinite(array)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _share(array: np.ndarray, low: float, high: float) -> np.ndarray:
    """Where each value lies from `low` (0) to `high` (1). Halving keeps the span finite."""
    share = (array / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    return np.clip(np.nan_to_num(share), 0, 1)


def _tile(pixels: np.ndarray) -> np.ndarray:
    """Lays out `[..., height, width, channels]` in rows, with white lines in between."""
    if pixels.ndim == 3:
        return pixels
    *leading, height, width, channels = pixels.shape
    count = math.prod(leading)
    columns = leading[-1] if len(leading) > 1 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    sheet = np.full((rows, height + 1, columns, width + 1, channels), 255, np.uint8)
    for number, tile in enumerate(pixels.reshape(count, height, width, channels)):
        sheet[number // columns, :height, number % columns, :width] = tile
    return sheet.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]
