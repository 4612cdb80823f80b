"""The `jaxmetrics` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from jaxmetrics.analysis.plot import plot_runs


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with the given arguments, or else the process's. Returns its exit status."""
    parser = argparse.ArgumentParser(prog="jaxmetrics", description="Tools for logged runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    plot = commands.add_parser("plot", help="draw the learning curves of one or more runs")
    plot.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a folder that the Jsonl writer wrote to; seeds in subfolders count as one run",
    )
    plot.add_argument(
        "--key",
        action="append",
        dest="keys",
        metavar="K",
        help="a key to draw, with all that is nested under it; may be repeated (default: all)",
    )
    plot.add_argument(
        "--out",
        default="curves.png",
        metavar="FILE",
        help="the picture to write, such as a .png, .svg or .pdf (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings(record=True) as caught:
            plot_runs(arguments.runs, keys=arguments.keys, out=arguments.out)
    except (ImportError, KeyError, OSError, ValueError) as error:
        cause = error.args[0] if isinstance(error, KeyError) else error  # KeyError adds quotes
        print(f"jaxmetrics: error: {cause}", file=sys.stderr)
        return 1
    for warning in caught:
        print(f"jaxmetrics: warning: {warning.message}", file=sys.stderr)
    print(f"Saved {arguments.out}")
    return 0
