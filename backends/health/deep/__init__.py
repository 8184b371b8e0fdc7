"""The checks that load the hardware: what to run, how to read it, and how to judge it."""
