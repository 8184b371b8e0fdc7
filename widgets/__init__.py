"""Widgets take values and post messages. They do no I/O."""
