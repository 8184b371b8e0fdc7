"""Measurements against the speed targets and the peers. Run `python -m benchmarks --help` in the checkout."""
