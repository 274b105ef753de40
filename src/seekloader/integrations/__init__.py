"""All that seekloader knows about frameworks, one module for each."""
