"""The real product on simulated hardware."""
