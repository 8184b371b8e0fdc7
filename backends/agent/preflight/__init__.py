"""What a launch asks of a node before any rank starts."""
