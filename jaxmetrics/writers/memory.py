"""The writer that keeps records in a list."""

from jaxmetrics.results.record import Record


class Memory:
    """Keeps every record, for tests and notebooks.

    It grows with each `Record`, so give a long run a `Jsonl` writer instead.

    Attributes:
        records: The records, unchanged and in the order in which they came.

    Example:
        >>> memory = jm.writers.Memory()
        >>> with jm.Reporter([memory]) as reporter:
        ...     reporter.write({"loss": 0.5}, 10)
        >>> [(record.step, record.results) for record in memory.records]
        [(10, {'loss': 0.5})]
    """

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        """Appends the record to `records`."""
        self.records.append(record)

    def close(self) -> None:
        """Does nothing: the records stay."""
