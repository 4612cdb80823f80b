"""Draws learning curves and comparisons.

A picture and the HTML page must show the same thing, so the work is done in two stages. `layout`
decides everything that a reader will see: the panels (`default_keys`), each run's points (`view`),
the bands across seeds, the `grids` of layers, and the `notes` under each panel. It returns plain
arrays and texts. Then `curves` draws those with matplotlib, and `analysis.page` in a browser.

`comparison` draws the table of `compare`, and `figures` has what all matplotlib pictures share.
"""
