"""Checking that a framework has the private parts that an adapter needs, and getting between."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial, reduce, wraps
from typing import Any, Self

from seekloader import DataLoader, Driver
from seekloader.loader.driver import OnPass, Resizes

_ABSENT = object()


def missing(root: Any, paths: Iterable[str]) -> list[str]:
    """Those of the dotted paths that lead to no attribute."""

    def step(owner: Any, name: str) -> Any:
        return owner if owner is _ABSENT else getattr(owner, name, _ABSENT)

    return [path for path in paths if reduce(step, path.split("."), root) is _ABSENT]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For good, and once: calls of a class's or module's function go to `wrapper`, with it."""
    if hasattr(stock := getattr(owner, name), "_seekloader"):
        return

    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    vars(wrapped)["_seekloader"] = True
    setattr(owner, name, wrapped)


class Patches:
    """Attributes set on single objects, never on classes, until `undo` or the end of a `with`.

    Unlike an `ExitStack`, it can be pickled with the trainer that holds it.
    """

    def __init__(self) -> None:
        self._undos: list[Callable[[], Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def on_undo(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._undos.append(partial(function, *args, **kwargs))

    def enter(self, context: AbstractContextManager[Any]) -> None:
        context.__enter__()
        self.on_undo(context.__exit__, None, None, None)

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        self.on_undo(_put_back, owner, name, [own[name]] if name in own else [])
        own[name] = value

    def on_pass(self, loader: DataLoader[Any], callback: OnPass) -> None:
        driver = Driver(loader)
        self.on_undo(driver.on_pass, driver.info.on_pass)
        driver.on_pass(callback)

    def fix_batch_size(self, loader: DataLoader[Any], resizes: Resizes) -> None:
        """The framework counts the loader's steps beforehand."""
        Driver(loader).bind(resizes=resizes)
        self.on_undo(Driver(loader).bind, resizes="always")

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the method go to `wrapper`, with the method as its first argument."""
        # A bound method would be pickled by name, and so come back as the wrapper.
        method = vars(owner).get(name) or partial(getattr(type(owner), name), owner)
        self.set(owner, name, partial(wrapper, method))

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()


def _put_back(owner: Any, name: str, before: list[Any]) -> None:
    vars(owner).pop(name, None)
    vars(owner).update((name, value) for value in before)
