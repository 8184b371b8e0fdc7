"""The one facade that every screen and command is a client of."""
