"""The writer that keeps records in a list."""

from jaxmetrics.core.record import Record


class Memory:
    """Keeps every record, for tests and notebooks.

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
