"""Per-environment running totals that turn steps into finished episodes."""
