"""Checking that a framework has the private parts that an adapter needs, and getting between."""

from collections.abc import Callable, Iterable
from functools import partial, reduce, wraps
from typing import Any

from seekloader.loader import control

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
    """Attributes set on single objects, never on classes, until `undo`."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        self._undos.append(partial(_put_back, owner, name, [own[name]] if name in own else []))
        own[name] = value

    def watch(self, loader: control.Loader, watcher: control.Watcher) -> None:
        self._undos.append(partial(control.watch, loader, control.watcher_of(loader)))
        control.watch(loader, watcher)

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
