"""Turn what the user asked for into an exact, checked plan."""
