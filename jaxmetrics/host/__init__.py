"""Everything that reads state on the host; never part of a training step."""
