"""The library's own exception and warning, and the argument check that every layer shares."""

import operator
import reprlib
import sys
import warnings
from typing import Any

MAX_COUNT = 2**62
"""The largest size, position, epoch or step. Sums of two still fit in a signed 64-bit integer."""
START_OVER = "To go on without the saved place, leave the state out and call loader.seek(epoch)."
_NOT_THE_PROGRAM = (
    *("seekloader", "torch", "contextlib", "tqdm", "torchdata", "accelerate", "transformers"),
    *("trl", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "verl"),
)


class StateError(ValueError):
    """A saved state cannot be resumed here. The message names the cause and the way out."""


class DataWarning(UserWarning):
    """The data is right, but something deserves a look, such as a resume that will be slow."""


def damaged(what: str) -> StateError:
    return StateError(f"This state is damaged: {what}. Load an earlier checkpoint. {START_OVER}")


def show(value: Any) -> str:
    """A short repr: a damaged state may hold anything."""
    try:
        return reprlib.repr(value)
    except ValueError:  # an integer with too many digits to print
        return "a huge number"


def warn(message: str) -> None:
    """Give a `DataWarning` that points at the program's own line."""
    level, frame = 1, sys._getframe()
    while (
        frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_PROGRAM
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DataWarning, stacklevel=level)


class Notices:
    """What one loader has been warned of. Each cause warns once."""

    def __init__(self) -> None:
        self.told: dict[str, str] = {}
        self.silent = False

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self.told and not self.silent:
            self.told[cause] = message
            warn(message)


def whole_number(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int:
    """Return `value` as a plain int, or raise an error that names the argument."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = int(operator.index(value))
    except TypeError:
        raise TypeError(f"{name} must be an integer, but got {value!r}.") from None
    if number < low:
        raise ValueError(f"{name} must be at least {low}, but got {number}.")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, but got {number}.")
    return number
