"""The metric protocol, the state container and the result types."""
