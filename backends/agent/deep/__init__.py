"""The node's side of the checks that load the hardware."""
