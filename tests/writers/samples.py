"""Records that several writers' tests share."""

import io
import math

import numpy as np

from jaxmetrics.results.record import Record

NAN, INF = math.nan, math.inf
NAMES = ["lag(ms)", "lag[ms]", "speed@max", "größe", "lag_ms_", "a*b", "step", "=1+1", "../up"]
VIDEO = np.random.default_rng(0).integers(4, size=(20, 32, 32, 3), dtype=np.uint8) * 85


def frames_of(gif):
    """A GIF's frames, and the milliseconds of the first."""
    from PIL import Image, ImageSequence

    image = Image.open(io.BytesIO(gif))
    milliseconds = image.info["duration"]
    return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(image)]), milliseconds


def every_kind(step=10):
    """One record with each kind of result."""
    return Record(
        step,
        {
            "loss": 0.1,
            "episode": {"count": 2**53 + 1, "return": NAN},
            "solved": True,
            "peak": -INF,
            "größe": 1.5,
            "note": "Infinity",
            "per_agent": np.array([1.0, NAN, 3.0]),
            "recent": np.array([NAN, 4.0, 5.0]),
            "sizes": np.array([1, 2, 3, 0]),
            "visits": np.array([[0, 1, 2], [3, 4, 50]]),
            "_nonfinite": {"loss": 2},
        },
        time=1_700_000_000.5,
        kinds={"recent": "series", "sizes": "histogram", "visits": "image"},
        edges={"sizes": (0.0, 1.0, 2.0)},
    )


def history():
    """The records behind the sample files in `tests/data/formats`."""
    return [
        every_kind(),
        Record(3_000_000_000, {"loss": 0.05, "late": 8}, time=1_700_000_001.5),
        Record(7, {"vs_episodes/loss": 0.05}, time=1_700_000_001.5, origin_step=3_000_000_000),
    ]


def write_all(writer, records):
    for record in records:
        writer.write(record)
    writer.close()
