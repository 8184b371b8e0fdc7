"""Start, follow, stop, explain and restart jobs."""
