"""`Reporter`, which carries results from the devices to the writers.

A training loop must not wait for its logs. So the caller's thread only checks the arguments and
starts the work on the device, and background threads do the rest. One report goes through:

1. `request.py`, `seeds.py` and `configs.py`, which check the arguments and name the runs.
2. `device_reading.py` for a state, `host_values.py` for a dict, or `streaming.py` inside `jit`.
3. `records.py`, which makes a record for each run and step, with its rates.
4. `finishing.py`, which adds timings, the results of callbacks, and copies for other x axes.

`delivery/` has the threads and queues that run these steps and feed the writers. Start reading at
`reporter.py`.
"""
