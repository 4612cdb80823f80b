"""Logging a whole model or optimizer, with no taps in its source."""
