"""Exact, mergeable training metrics that live inside jitted JAX steps."""
