"""How an update runs.

JAX pays for each array that enters a step, so a state with an array for each of 200 keys would be
slow. Keys that have equal metrics therefore share one array, with a row for each key, and are
updated together under `vmap`.

An update passes through these modules, in order:

- `metrics` has the public `Metrics` class.
- `values` turns the user's tree into one `Feed` for each name, with its masks and weights.
- `routing` finds the keys that read each name, and `checks` joins and checks each key's feeds.
- `group` holds the keys that share an array, and stacks their feeds. `layout` says which key has
  which row.
- `kernels` maps a `recipe` over the rows. The recipe unpacks one row (`packing`), and calls the
  metric. From there, the way to a sum goes on in `core/batch.py`.

A tap takes the same way, but stops once its value is measured; `partials` merges it later.
"""
