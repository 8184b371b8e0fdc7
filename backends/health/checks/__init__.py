"""The passive checks: pure functions of a node's facts, its earlier counters, its peers and its profile."""
