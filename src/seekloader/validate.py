"""The one validator for saved values. A damaged state may hold anything.

Each `read_` function takes the value's name, as the error is to give it, and returns the value if
it is sound. Otherwise it raises `damaged(...)`, which is a `StateError`.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from seekloader.errors import MAX_COUNT, StateError, damaged, show

_T = TypeVar("_T")
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def read_int(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int:
    if type(value) is not int or not low <= value <= high:
        raise damaged(f"{name} is {show(value)}, not an integer from {low} to {high}")
    return value


def read_ints(
    name: str, value: Any, low: int = 0, high: int = MAX_COUNT, *, length: int | None = None
) -> list[int]:
    numbers = read_list(name, value, length)
    # In three passes at the speed of C, since there may be millions.
    if numbers and ({*map(type, numbers)} != {int} or min(numbers) < low or max(numbers) > high):
        raise damaged(f"{name} is {show(value)}, not integers from {low} to {high}")
    return numbers


def read_list(name: str, value: Any, length: int | None = None) -> list[Any]:
    """A tuple will do too: it is what a list was before it went through JSON."""
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        wanted = "a list" if length is None else f"a list of {length}"
        raise damaged(f"{name} is {show(value)}, not {wanted}")
    return list(value)


def read_as(name: str, value: Any, kind: type[_T]) -> _T:
    """For a bool, a str or a dict."""
    if not isinstance(value, kind):
        raise damaged(f"{name} is {show(value)}, not a {kind.__name__}")
    return value


def read_choice(name: str, value: Any, choices: Collection[_T]) -> _T:
    for choice in choices:
        if type(value) is type(choice) and value == choice:
            return choice
    raise damaged(f"{name} is {show(value)}, not one of {show(list(choices))}")


def expect(sound: object, fault: str) -> None:
    """For a rule between several values. `fault` says what is wrong if it does not hold."""
    if not sound:
        raise damaged(fault)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Inside, a saved value may be indexed and unpacked as if it had the right shape.

    It is also a decorator.
    """
    try:
        yield
    except StateError:
        raise
    except _WRONG_SHAPE as error:
        raise damaged(f"{name} cannot be read") from error
