"""The code that runs on nodes: Python 3.6, the standard library and relative imports only."""
