"""All that seekloader knows about frameworks. Each adapter steers a loader by its `Driver`."""
