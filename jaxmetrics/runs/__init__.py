"""A run's files: where they lie, how they are written, and how they are read back.

A run has a folder, on a disk or in a bucket, with a log in one or more formats, its config and its
outcome. Jobs are killed and restarted, and readers look while they write. So every change to a
folder leaves it whole, and nothing that was logged is deleted.

- Where files lie: `storage` hides the difference between disks and `buckets`, and `folders` names
  each run's folder.
- What they hold: `formats` has each format's writing beside its reading. `configs` and `outcomes`
  are the two small files next to a log.
- Writing: start with `log_files`. `resuming` makes room for a job that repeats steps, and `reruns`
  judges one with another config. `ownership` keeps a second job out, with `locks` on a disk.
- Reading: `finding` finds the logs under a folder, and each is read into a `logs.Log`. `reading`
  is `read_run`, and `following` reads only what is new.
"""
