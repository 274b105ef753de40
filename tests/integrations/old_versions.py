"""What the tests allow for in the oldest versions of the frameworks."""

import warnings

import datasets


def allow_replays_of_old_datasets():
    """Some states of datasets 4 are inexact. The loader finds that out, says so, and replays."""
    if datasets.__version__.startswith("4."):
        warnings.filterwarnings("ignore", "The saved state .* is replayed")
