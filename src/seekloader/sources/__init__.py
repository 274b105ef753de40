"""What tables, streams and sharded streams share: the `Source` interface, and the one pass."""
