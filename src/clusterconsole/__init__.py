"""See, check and launch on a GPU cluster. The command line is public; no Python name but `__version__` is."""

__version__ = "0.1.0"
__all__ = ["__version__"]
