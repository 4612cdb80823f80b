"""The formats of logs: JSON Lines, CSV and TensorBoard's event files.

A module such as `csv` holds a format's rules, writes it, and prepares a log for a restarted run.
Its `csv_reader` quickly reads the scalars of a log, whether we or another tool wrote it.
"""
