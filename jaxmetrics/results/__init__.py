"""What leaves a state: results with their kinds, records, and their written forms.

Read `kinds` first. Its `Result` carries a value with its kind from `compute` to the writers, and
back from the readers. `record` has the `Record` that a writer is given, and `writable` puts a
record's results in the plain forms that files take.

Both the writers and the readers need the rest: `secrets` takes passwords and tokens out, `layers`
recognizes a quantity with a value for each layer, and `diagnosis` has the rules of `diagnose`.
"""
