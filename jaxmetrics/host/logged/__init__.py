"""The parts of the mutable loggers: buffers of host values, folded by the catalogue's metrics."""
