"""The `seekloader` command."""
