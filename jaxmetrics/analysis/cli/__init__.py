"""The `jaxmetrics` command.

`options` declares each command's flags, and `commands` passes them on to the function that Python
users would call. `main`, here, turns warnings and errors into one line each, with no traceback.
"""

import os
import sys
import warnings
from collections.abc import Sequence

from jaxmetrics.analysis.cli.commands import COMMANDS
from jaxmetrics.analysis.cli.options import parser
from jaxmetrics.analysis.load.loading import cause_of
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.results.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with the given arguments, or else the process's. Returns its exit status."""
    options = vars(parser().parse_args(argv))
    said = set()

    def say(message: str) -> None:
        if message not in said:
            said.add(message)
            print(f"jaxmetrics: {printable(message)}", file=sys.stderr)

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        say(f"warning: {without_secrets(str(message))}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            COMMANDS[options.pop("command")](**options)
        except BrokenPipeError:  # a reader such as `head` has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit complains
        except (ImportError, KeyError, OSError, ValueError) as error:
            say(f"error: {cause_of(error)}")
            return 1
    return 0
