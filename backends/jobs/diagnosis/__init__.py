"""Say why a job failed or hangs."""
