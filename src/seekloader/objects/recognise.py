"""Telling what other people's objects and calls are, without importing their libraries."""

import sys
from itertools import islice, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

_CALL_DEPTH = 24


def is_a(value: Any, *names: str, of: tuple[str, ...] = ()) -> bool:
    """isinstance by the class's name, and by the package that it is `of`, if any are given.

    It goes by `type`, because Accelerate's loaders lie about their `__class__`.
    """
    return any(
        kind.__name__ in names and (not of or kind.__module__.partition(".")[0] in of)
        for kind in type(value).__mro__
    )


def calls_from(*modules: str, until: str = "") -> list[FrameType]:
    """The nearest running calls of functions of these modules, innermost first.

    It looks no further than to a function of any module that is called `until`.

    The last resort, for a library that wraps or steers a sampler and has no hook to say so. It
    never returns a frame of the program's: reading `f_locals` keeps that frame's values alive.
    """
    stack = islice(walk_stack(sys._getframe()), _CALL_DEPTH)
    frames = takewhile(lambda call: call[0].f_code.co_name != until, stack)
    return [frame for frame, _ in frames if frame.f_globals.get("__name__") in modules]


def owners(frames: list[FrameType]) -> list[Any]:
    """The objects whose methods these calls are."""
    return [each.f_locals["self"] for each in frames if each.f_code.co_varnames[:1] == ("self",)]


def length_of(value: Any) -> int | None:
    """None if it has none. A loader or a wrapper has a `__len__` even then, which raises.

    So may a dataset's, with any error, until it has been set up.
    """
    try:
        return len(value)
    except Exception:
        return None
