"""Puts a sweep on one HTML page, which can be sent to a colleague.

The page must open anywhere, with no network and no server, so it holds everything: plotly's
JavaScript, the style sheet, and the curves, which are thinned to keep it small. It computes nothing
itself. The panels are those of `plot.layout` and `snapshots`, and `table` has the rows of `status`.

`document` has `to_html`, which fills in the template `page.html`. Every text in it is escaped, and
goes through `privacy`. `page.js` draws the panels, and responds to the reader.
"""
