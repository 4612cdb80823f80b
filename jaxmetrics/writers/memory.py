"""The writer that keeps records in a list."""

from jaxmetrics.core.record import Record


class Memory:
    """Keeps every record, for tests and notebooks.

    >>> memory = jm.writers.Memory()
    >>> with jm.Reporter([memory]) as reporter:
    ...     reporter.write({"loss": 0.5}, 10)
    >>> [(record.step, record.results) for record in memory.records]
    [(10, {'loss': 0.5})]

    Attributes:
        records: The records, unchanged and in the order in which they came.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        """Appends the record to `records`."""
        self.records.append(record)

    def close(self) -> None:
        """Does nothing: the records stay."""
