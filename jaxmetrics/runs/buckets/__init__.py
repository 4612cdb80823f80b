"""A run in a bucket, where a file cannot be appended to or locked, and the store may be away.

- `stores` has `Url`, and all that is particular to S3 or Google Cloud Storage.
- `outages` waits for a store to come back.
- `parts` is the layout of a log as several files, which readers and writers both use.
- `claims` decides which of two jobs writes a run.
- `uploads` is the log that a writer appends to, with its rescue copy from `local_copies`.
"""
