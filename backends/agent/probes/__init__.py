"""Read a node's hardware and report facts, never verdicts."""
