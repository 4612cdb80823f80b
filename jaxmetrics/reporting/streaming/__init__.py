"""Reports from inside compiled code.

A program that trains in one `jit` never returns to Python between reports, so it has to call the
host. Under `vmap`, JAX would make that call for every mapped element at every step, due or not.
`host_call.py` makes it one call, and only when a report is due. `stream.py` decides what is sent
and makes the records.
"""
