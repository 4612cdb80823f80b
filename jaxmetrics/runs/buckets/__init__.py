"""A run in a bucket: its parts, uploads, claims and outages."""
