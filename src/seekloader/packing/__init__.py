"""Datasets that the library offers: sharded streams and packed documents."""
