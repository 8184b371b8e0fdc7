"""A job's part on one node: its folder, its supervisor and its ranks."""
