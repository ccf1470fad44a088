"""Compare two checkpoints by their values and optimizer state, whatever their layout."""
