"""Answers questions about runs from their logs: how they are doing, and which is better.

Everything here starts from the files that `jaxmetrics.runs` reads, so it works while a job is still
running, on another machine, and on other tools' logs. It knows no writer.

- `load` finds runs, reads them into curves, and decides which are seeds of one experiment.
- `compare` gives each run a score, and each group of seeds an estimate with an interval.
- `diagnosis` lists what went wrong in each run.
- `plot` works out what each panel shows, and draws it with matplotlib.
- `status` tells which runs are alive, which have ended and which have diverged.
- `page` puts the status table and the panels into one HTML file.
- `cli` is the `jaxmetrics` command, which only passes its options on to these.

Each of them imports only those that are listed before it. Start with `load`.
"""
