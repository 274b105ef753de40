"""Sharded streams: lanes that any layout of ranks and workers can read."""
