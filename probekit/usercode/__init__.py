"""The local code that a run executes: read once, keyed whole, and the same in every process."""
