"""What the author of a metric needs.

A running sum in float32 stops growing after a few million steps, and one NaN erases it. So a metric
is handed its observations with the masked and non-finite ones already marked, and keeps its sums in
two words each.

Read `metric` first, for the protocol, and `mean` for its smallest use. `batch` is what `update`
receives, and its sums are taken in `reductions`. `exact` has the two-word `Count` and `Total`. How
a whole `Metrics` state is updated is in `engine`.
"""
