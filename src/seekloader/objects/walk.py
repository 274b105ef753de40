"""Walking over what other people's objects hold, within bounds and without running their code.

`walk` goes breadth first along whatever links its caller names. `search` goes everywhere that code
could reach a random generator from. Saved states and seeds name generators by its paths, so the
order in which it goes must not change.
"""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from random import Random
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

Path = tuple[str | int, ...]
"""The attributes and items that lead to a value."""
Links = Callable[[Any], Iterable[tuple[Any, Any]]]
"""Gives the values in an object that a walk is to go on to, each with its name or key."""

GENERATOR_TYPES = (
    *(torch.Generator, Random),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
SCALAR_TYPES = frozenset((type(None), bool, int, float, str))
SHORT, SAMPLED = 32, 4
"""Of a container that is longer than `SHORT`, only the first `SAMPLED` items are opened."""

_ATOMS = (type(None), int, float, str, bytes, np.generic, ModuleType, GetSetDescriptorType)
_CONTAINERS = (dict, list, tuple, deque)
_LIBRARIES = (
    *("builtins", "abc", "collections", "typing", "numpy", "torch", "seekloader"),
    # The code of these leads to a generator that only names files and locks.
    *("datasets", "multiprocessing", "tempfile"),
)
_DEEPEST, _MOST_OBJECTS = 32, 20_000
_CALL = 14  # A step into a function counts for this much depth: each leads to many more.
_IN_MODULE = _DEEPEST - 10  # the depth at which a module's variables stand
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def attributes_of(part: Any) -> list[tuple[str, Any]]:
    """An object's own attributes, those in slots too. No `__getattr__` is asked."""
    try:
        found = [*object.__getattribute__(part, "__dict__").items()]
    except AttributeError:
        found = []
    for kind in type(part).__mro__:
        for name, slot in list(vars(kind).items()) if "__slots__" in kind.__dict__ else ():
            if _is(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found.append((name, slot.__get__(part)))
    return found


def walk(
    root: Any, links: Links, deepest: int = _DEEPEST, most: int = _MOST_OBJECTS
) -> Iterator[tuple[Path, Any, Any]]:
    """Each path with its holder and value, the nearest first. Each object is opened once."""
    waiting: deque[tuple[Path, Any]] = deque([((), root)])
    opened, count = {id(root)}, 0
    while waiting and count < most:
        path, holder = waiting.popleft()
        for key, value in links(holder):
            count += 1
            yield (*path, key), holder, value
            is_new = type(value) not in SCALAR_TYPES and id(value) not in opened
            if is_new and len(path) + 1 < deepest:
                opened.add(id(value))
                waiting.append(((*path, key), value))


def objects_in(root: Any, links: Links, deepest: int = _DEEPEST) -> list[Any]:
    """`root` and all that `links` lead to, each once, the nearest first."""
    found = (value for _, _, value in walk(root, links, deepest, sys.maxsize))
    return [*{id(each): each for each in (root, *found)}.values()]


def datasets_in(dataset: Any) -> list[Any]:
    """The dataset, and those in its attributes, lists and tuples, three levels deep."""

    def links(holder: Any) -> Iterator[tuple[str, Any]]:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            held = value[:SHORT] if isinstance(value, list | tuple) else [value]
            yield from ((name, each) for each in held if isinstance(each, Dataset))

    return objects_in(dataset, links, 3)


def search(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[tuple[str, Any]]:
    """What `owner` holds at any depth, each with a path that is the same in every process.

    It follows attributes, items, bound methods and closures. Last come the variables of the modules
    that its code is from, whether that uses them or not; their paths begin with "@". It does not
    look inside a part that `skip` accepts. Of a long container it opens the first few items, and
    the others only if those hold a generator, so that millions of rows cost nothing.
    """
    state = _Search(skip)
    # Code comes last, so that it cannot use up the limit before the owner's data has been seen.
    state.visit("", owner, 0, in_turn=True)
    while state.code:
        state.visit(*state.code.popleft(), in_turn=True)
    for path, value in _variables([*state.modules.values()]):
        state.visit(path, value, _IN_MODULE, in_turn=True)
    while state.code:  # Of these variables, the classes are followed, but not all of their methods.
        path, part, depth = state.code.popleft()
        if _is(part, type) or part.__closure__:
            state.visit(path, part, depth, in_turn=True)
    return state.found


class _Kind(NamedTuple):
    """How objects of one type are opened. To work that out takes longer than to open one."""

    is_atom: bool
    is_generator: bool
    is_code: bool
    container: Any
    """The built-in type whose methods give the items: those of a subclass may read files."""
    members: Links | None


class _Search:
    def __init__(self, skip: Callable[[Any], bool]) -> None:
        self.found: list[tuple[str, Any]] = []
        self.code: deque[tuple[str, Any, int]] = deque()  # functions and classes, yet to be opened
        self.modules: dict[int, dict[str, Any]] = {}
        self._skip = skip
        self._seen: set[int] = set()
        self._kinds: dict[int, _Kind] = {}

    def visit(self, path: str, part: Any, depth: int, in_turn: bool = False) -> bool:
        """Say whether a generator was met that had not been met before."""
        if id(part) in self._seen:
            return False
        if (kind := self._kinds.get(id(type(part)))) is None:
            kind = self._kinds[id(type(part))] = _kind_of(type(part))
        is_too_far = depth >= _DEEPEST or len(self.found) >= _MOST_OBJECTS
        if kind.is_atom or (is_too_far and not kind.is_generator):
            return False
        if kind.is_code and not in_turn:
            self.code.append((path, part, depth))
            return False
        self._seen.add(id(part))
        self.found.append((path, part))
        if kind.is_generator or (depth and self._skip(part)):
            return kind.is_generator
        is_function, met = type(part) is FunctionType, False
        if is_function and _package(part) not in _LIBRARIES:
            self.modules.setdefault(id(part.__globals__), part.__globals__)
        depth += _CALL if is_function else 1
        if kind.container and (met := self._visit_items(path, part, kind.container, depth, False)):
            self._visit_items(path, part, kind.container, depth, True)
        for name, member in kind.members(part) if kind.members else ():
            if type(member) not in SCALAR_TYPES:
                met |= self.visit(f"{path}.{name}" if name else path, member, depth)
        return met

    def _visit_items(self, path: str, part: Any, base: Any, depth: int, whole: bool) -> bool:
        pairs, met = dict.items(part) if base is dict else enumerate(base.__iter__(part)), False
        opened = list(islice(pairs, None if whole or base.__len__(part) <= SHORT else SAMPLED))
        for number, (key, item) in enumerate(opened):
            if type(item) not in SCALAR_TYPES:
                met |= self.visit(f"{path}[{key if _is(key, (int, str)) else number}]", item, depth)
        return met


def _kind_of(kind: type) -> _Kind:
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    members = next(links for bases, links in _MEMBERS if issubclass(kind, bases))
    return _Kind(
        is_atom=issubclass(kind, _ATOMS),
        is_generator=issubclass(kind, GENERATOR_TYPES),
        is_code=issubclass(kind, FunctionType | type),
        container=container,
        members=None if kind is container and kind is not deque else members,
    )


def _of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults and closure."""
    if _package(function) in _LIBRARIES:
        return
    yield "defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def _of_class(part: type) -> list[tuple[str, Any]]:
    kinds = [kind for kind in part.__mro__ if _package(kind) not in _LIBRARIES]
    held = [pair for kind in kinds for pair in list(vars(kind).items())]
    return [(name, value) for name, value in held if _is(value, FunctionType) or name[:2] != "__"]


_MEMBERS: tuple[tuple[Any, Links], ...] = (
    (FunctionType, _of_function),
    (MethodType, lambda part: [("self", part.__self__), ("function", part.__func__)]),
    (BuiltinMethodType, lambda part: [("self", part.__self__)]),
    (partial, lambda it: [("function", it.func), ("args", it.args), ("keywords", it.keywords)]),
    (staticmethod | classmethod, lambda part: [("", part.__func__)]),
    (property, lambda part: [("", part.fget)]),
    (type, _of_class),
    (object, lambda part: [*attributes_of(part), ("class", type(part))]),
)


def _variables(spaces: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Those of some modules that may draw, and of the modules near them that these import."""
    known, direct = set(map(id, spaces)), len(spaces)
    for number, space in enumerate(spaces):  # grows as it goes
        module = str(space.get("__name__")).replace("__mp_main__", "__main__")
        is_own = not _is_installed(space.get("__file__"))
        for name, value in list(space.items()):
            if _is(value, GENERATOR_TYPES) or (is_own and name[:2] != "__" and _may_draw(value)):
                yield f"@{module}:.{name}", value
            elif number < direct and _is(value, ModuleType | FunctionType):
                other = vars(value) if _is(value, ModuleType) else value.__globals__
                is_near = str(other.get("__name__")).partition(".")[0] == module.partition(".")[0]
                if id(other) not in known and (is_near or (is_own and is_programs(other))):
                    known.add(id(other))
                    spaces.append(other)


def _may_draw(value: Any) -> bool:
    """Transforms, and the program's own objects. Other libraries' would lead everywhere."""
    if _is(value, ModuleType | FunctionType):
        return False
    kind = value if _is(value, type) else type(value)
    if _is(value, torch.nn.Module):  # A model is large, and no transform.
        return _package(kind) != "torch" and not vars(value).get("_modules")
    module = sys.modules.get(str(kind.__module__))
    if module is not None and is_programs(vars(module)):
        return True
    plain = _is(value, dict | list | tuple | SimpleNamespace)
    return plain or (callable(value) and not _is(value, type))


def is_programs(space: dict[str, Any]) -> bool:
    name, file = str(space.get("__name__")), space.get("__file__")
    if name.partition(".")[0] in _LIBRARIES:
        return False
    return name in ("__main__", "__mp_main__") or not (file is None or _is_installed(file))


@cache
def _is_installed(file: str | None) -> bool:
    return file is not None and (file.startswith(_INSTALLED) or "-packages" in file)


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def _is(part: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not wake a lazy proxy by asking for its `__class__`."""
    return issubclass(type(part), kinds)
