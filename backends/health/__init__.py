"""Judge facts."""
