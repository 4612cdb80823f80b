"""Per-environment running totals that turn steps into finished episodes, and how those ended."""

from jaxmetrics.episodes.endings import at_end, done_reasons, outcomes, short_episodes
from jaxmetrics.episodes.tracked import Tracked

__all__ = ["Tracked", "at_end", "done_reasons", "outcomes", "short_episodes"]
