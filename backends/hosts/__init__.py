"""Which nodes: hostfiles, schedulers' lists, filters and exclusions."""
