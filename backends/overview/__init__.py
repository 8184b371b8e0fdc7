"""Pure readings of a fleet snapshot: what needs attention, which nodes match, and which are alike."""
