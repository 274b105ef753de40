"""Sources: what a loader reads next, and what its state holds, for each kind of dataset."""
