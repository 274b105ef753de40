"""The library's own exception and warning, and the argument check that every layer shares."""

import operator
import warnings
from typing import Any

MAX_COUNT = 2**62
"""The largest size, position, epoch or step. Sums of two still fit in a signed 64-bit integer."""


class StateError(ValueError):
    """A saved state cannot be resumed here. The message names the cause and the way out."""


class DataWarning(UserWarning):
    """The data may not be what the script means. The message names the cause and the fix."""


class Notices:
    """What one loader has been warned of. Each cause is told once."""

    def __init__(self) -> None:
        self.told: dict[str, str] = {}
        self.silent = False

    def tell(self, cause: str, message: str) -> None:
        if cause not in self.told and not self.silent:
            self.told[cause] = message
            warnings.warn(message, DataWarning, stacklevel=2)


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
