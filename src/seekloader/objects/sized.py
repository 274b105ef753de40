"""Asking other people's objects for a length."""

from typing import Any


def length_of(value: Any) -> int | None:
    """None if it has none. A loader or a wrapper has a `__len__` even then, which raises.

    So may a dataset's, with any error, until it has been set up.
    """
    try:
        return len(value)
    except Exception:
        return None
