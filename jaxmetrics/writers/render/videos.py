"""Moved to `pictures.py`."""

from jaxmetrics.writers.render.pictures import Video, checked_fps

__all__ = ["Video", "checked_fps"]
