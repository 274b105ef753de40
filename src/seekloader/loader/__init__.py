"""The DataLoader and the fetching beneath it."""
