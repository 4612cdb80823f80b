"""Turns whatever the user calls their runs into one list of `LoadedRun`.

Users give a folder, several folders, labelled folders, or a pandas frame that they have filtered.
The rest of `analysis` should not care which. So all of these become a list of runs, each with a
name, a config, and curves that are sorted by step and have one value at each.

Start with `loading`. It finds the runs with `folders`, filters them with `selection`, and settles
repeated steps with `repeats`. `frames` converts between runs and a frame. Once runs are loaded,
`groups` decides which are seeds of one experiment, and `roles` guesses which keys are returns and
which are losses.
"""
