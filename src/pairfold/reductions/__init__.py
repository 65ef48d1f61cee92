"""Each reduction once, as a monoid written in formula nodes, with its derivative."""
