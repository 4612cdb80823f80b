"""Real processes that write a run. They are forked from one that has done the slow imports."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.util
import os
import random
import tempfile
import warnings

from jaxmetrics import writers
from jaxmetrics.results.record import Record

NAMES = ("Jsonl", "Csv", "TensorBoard")

# The server's socket goes there. Made later, it would lie in a folder that a test cleans.
multiprocessing.util.get_temp_dir()
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["jaxmetrics.writers", "s3fs", "PIL.Image", "tensorboard.summary.writer.record_writer"]
)


class Job:
    """Runs `work(connection, *arguments)` in a process with this one's environment."""

    def __init__(self, work, *arguments):
        self.connection, theirs = _context.Pipe()
        settings = dict(os.environ), work, theirs, *arguments
        self._process = _context.Process(target=_start, args=settings, daemon=True)
        self._process.start()
        theirs.close()

    def hear(self):
        assert self.connection.poll(120)
        return self.connection.recv()

    def kill(self):
        self._process.kill()
        self._process.join()


def _start(environment, work, connection, *arguments):
    os.environ.update(environment)
    tempfile.tempdir = None
    warnings.simplefilter("ignore")
    work(connection, *arguments)


def write_when_told(connection, folder):
    """Writes each record that it is sent, or closes on None, and answers with any error."""
    writer = writers.Jsonl(folder)
    while True:
        record = connection.recv()
        try:
            writer.write(record) if record else writer.close()
        except OSError as error:
            connection.send(str(error))
        else:
            connection.send(None)


def train(connection, folder, attempt, first_step, resume_step, config):
    """Writes until it is told to close, and tells of each flush. Its last word is a text."""
    chance = random.Random(attempt)
    options = {"resume_step": resume_step, "upload_seconds": 0.05}
    all_writers = [getattr(writers, name)(folder, **options) for name in NAMES]
    try:
        for step in itertools.count(first_step):
            results = {"loss": attempt, f"key{step if chance.random() < 0.1 else 0}": 1}
            record = Record(step, results, config=config)
            for writer in all_writers:
                writer.write(record)
            is_last = connection.poll(0.01)
            if is_last or chance.random() < 0.5:
                for writer in all_writers:
                    writer.close() if is_last else writer.flush()
                connection.send(step)
            if is_last:
                return connection.send("closed")
    except (OSError, ValueError) as error:
        for writer in all_writers:
            with contextlib.suppress(OSError):
                writer.close()
        connection.send(str(error))
