"""Tools that look at any loader, ours or not."""
