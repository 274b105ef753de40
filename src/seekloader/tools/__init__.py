"""The audit and the command line."""
