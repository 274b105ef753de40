"""Executors run the work that a source plans: in this process, or in one pool of workers."""
