"""The flags of each command. Most are named like the Python argument that they set."""

import argparse

from jaxmetrics.analysis.compare.bootstrap import INTERVALS
from jaxmetrics.analysis.compare.tables import FORMATS


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    whole = argparse.ArgumentParser(prog="jaxmetrics", description="Tools for logged runs.")
    commands = whole.add_subparsers(dest="command", required=True)
    for name, job, adders in [
        ("status", "show which runs are alive, have ended or have diverged", [_status, _direction]),
        ("diagnose", "list what went wrong in runs, with the step and the layer", []),
        ("html", "make one page with the runs' status and curves", [_groups, _panels, _page]),
        ("plot", "draw the learning curves of runs", [_groups, _panels, _picture]),
        ("compare", "print a table of the runs' scores", [_groups, _scores, _direction]),
    ]:
        command = commands.add_parser(name, help=job, description=f"{job.capitalize()}.")
        for add_options in (_runs, *adders):
            add_options(command)
    return whole


def _runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUNS", help="a folder with runs at any depth, a log or a URL")
    add(
        "--where",
        action="append",
        type=_condition,
        default=[],
        metavar="ENTRY=VALUE",
        help="take only the runs with this config value; may be repeated, and several values of "
        "one entry mean any of them",
    )
    add(
        "--step",
        action="append",
        metavar="COLUMN",
        help="the step column of other tools' CSV and JSON Lines logs; may be repeated, and each "
        "log uses the first that it has (default: step)",
    )


def _condition(text: str) -> tuple[str, str]:
    entry, equals, value = text.partition("=")
    if not (entry and equals) or entry.endswith(("!", "<", ">")):
        raise argparse.ArgumentTypeError(
            f"expected ENTRY=VALUE, such as lr=0.01, not {text!r}. Give --where once for each "
            "value to keep"
        )
    return entry, value


def _status(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--key",
        action="append",
        dest="keys",
        default=[],
        metavar="K",
        help="a key or a pattern whose newest values to show; may be repeated, and the first sorts "
        "the runs (default: the first return or accuracy, and the first loss)",
    )
    add("--follow", action="store_true", help="redraw as the logs grow, until Ctrl-C")


def _direction(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, is_lower in {"--lower-is-better": True, "--higher-is-better": False}.items():
        add(
            flag,
            action="store_const",
            const=is_lower,
            dest="lower_is_better",
            help="by default, the key's name says which way is better",
        )


def _groups(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--by",
        action="append",
        metavar="ENTRY",
        help="a config entry to group by, or 'run' for the name without the seed; may be repeated",
    )
    add("--task", metavar="ENTRY", help="the config entry that names the task")
    add(
        "--repeats",
        choices=["mean", "last"],
        default="mean",
        help="what to keep of several values at one step (default: %(default)s)",
    )


def _panels(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--key",
        action="append",
        dest="keys",
        metavar="K",
        help="a key or a pattern to draw, with all that is nested under it; may be repeated "
        "(default: the return, the loss, what went wrong, the layers, and then the rest)",
    )
    add("--x", default="step", metavar="K", help="step (the default), time or another key")
    add("--smooth", type=float, default=0, metavar="W", help="the weight of the past, such as 0.9")
    add("--log", choices=["x", "y", "xy"], default="", help="the logarithmic axes")
    add(
        "--steps",
        type=_range,
        default=(None, None),
        metavar="FROM:TO",
        help="the steps to draw, such as 100:5000, or 100: for all from there on",
    )
    _interval(parser)


def _range(text: str) -> tuple[float | None, float | None]:
    try:
        first, last = (float(end) if end else None for end in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected FROM:TO, such as 100:, not {text!r}") from None
    return first, last


def _interval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval",
        choices=INTERVALS,
        default="calibrated",
        help="percentile is rliable's, and too narrow with few seeds (default: %(default)s)",
    )


def _picture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        default="curves.png",
        metavar="FILE",
        help="the picture to write, such as a .png, .svg or .pdf (default: %(default)s)",
    )


def _page(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        default="runs.html",
        metavar="FILE",
        help="the page to write, or - for standard output (default: %(default)s)",
    )


def _scores(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--key", required=True, metavar="K", help="the curve to score")
    add(
        "--score",
        choices=["last", "best"],
        default="last",
        help="score the end of training, or each run's best point (default: %(default)s)",
    )
    add(
        "--last",
        type=float,
        default=0.1,
        metavar="SHARE",
        help="the share of the steps that is scored (default: %(default)s)",
    )
    add("--until", type=float, metavar="STEP", help="where to score (default: the last step)")
    add(
        "--normalize",
        metavar="LOW,HIGH|FILE",
        help="the scores that become 0 and 1, as in --normalize=-20,15, or a JSON file with those "
        'of each task: {"task": [low, high], ...}',
    )
    add(
        "--baseline",
        action="append",
        metavar="VALUE",
        help="the row that p_better refers to; give it once for each --by",
    )
    add("--threshold", type=float, metavar="SCORE", help="adds steps_to_threshold")
    add(
        "--all-intervals",
        action="store_true",
        help="adds optimality_gap, and intervals for it, mean, median and p_better",
    )
    _interval(parser)
    add("--format", choices=FORMATS, default="terminal", help="default: %(default)s")
    add("--intervals", metavar="FILE", help="also draw the intervals to this picture")
    add("--profile", metavar="FILE", help="also draw the performance profiles to this picture")
    add("--curves", metavar="FILE", help="also draw the curves over all tasks to this picture")
