"""All that a loader says to other ranks."""
