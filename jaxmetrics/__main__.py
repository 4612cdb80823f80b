"""Lets `python -m jaxmetrics` stand in for the `jaxmetrics` command."""

import sys

from jaxmetrics.analysis.cli import main

if __name__ == "__main__":
    sys.exit(main())
