"""Iterable datasets.

Each worker, or the main process alone, has a reader with an iterator of its own. A reader sends a
*mark* with each batch, which is enough to bring a new iterator to the same place and to check that
it got there. The state is the marks of the batches last handed over.
"""
