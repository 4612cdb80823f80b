"""Reads finished or running runs from their logs, and compares and plots them."""
