"""Reach nodes and talk to their agents."""
