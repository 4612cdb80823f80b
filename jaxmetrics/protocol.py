"""The parts that the built-in metrics are made of, for yours."""

from jaxmetrics.core.exact import Count, Total
from jaxmetrics.core.protocol import Prepared, Unordered, Wrapper
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.results.kinds import BinCounts, Confusion, Image, Series, Table

__all__ = [
    "BinCounts",
    "Confusion",
    "Count",
    "Image",
    "Prepared",
    "Series",
    "Table",
    "Total",
    "Unordered",
    "Wrapper",
    "exact_sum",
]
