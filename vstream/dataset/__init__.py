"""`Dataset`: its options, and iteration without a loader."""
