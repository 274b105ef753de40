"""Finding the random generators that other people's objects own, and saving their states."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

_KINDS = (
    *(torch.Generator, random.Random),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
_ATOMS = (type(None), int, float, str, bytes, np.generic, ModuleType, GetSetDescriptorType)
_PLAIN = frozenset((bool, int, float, str))
_LIBRARIES = (
    *("builtins", "abc", "collections", "typing", "numpy", "torch", "seekloader"),
    # The code of these leads to a generator that only names files and locks.
    *("datasets", "multiprocessing", "tempfile"),
)
_SHORT, _SAMPLED, _DEEPEST, _MOST_OBJECTS = 32, 4, 32, 20_000
_CALL = 14  # A step into a function counts for this much depth: each leads to many more.


def find_generators(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """The generators of torch, NumPy and `random` that `owner` can draw from, but the global ones.

    Each is named by the way to it, which is the same in every process. See `parts_of` for where
    they are looked for.
    """
    return {path: part for path, part in parts_of(owner, skip) if _is_owned_generator(part)}


def global_generators() -> dict[int, Any]:
    """By their ids, as `copy.deepcopy` takes what a copy is to share."""
    methods: tuple[Any, ...] = (random.random, np.random.random)
    found = (torch.default_generator, random, np.random, *(method.__self__ for method in methods))
    return {id(generator): generator for generator in found}


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def same_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(same_state(value, other.get(key)) for key, value in one.items())
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def parts_of(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[tuple[str, Any]]:
    """What `owner` holds at any depth, each with the way to it. No code of theirs is run.

    It follows attributes, items, bound methods and closures, and for a few calls the globals that
    methods name. It does not look inside a part that `skip` accepts. Of a long container it opens
    the first few items, and the others only if those hold a generator, so that millions of rows
    cost nothing.
    """
    found: list[tuple[str, Any]] = []
    seen: set[int] = set()
    code: deque[tuple[str, Any, int]] = deque()

    def visit(path: str, part: Any, depth: int, in_turn: bool = False) -> bool:
        """Say whether a generator was met that had not been met before."""
        is_generator = _is(part, _KINDS)
        too_far = depth >= _DEEPEST or len(found) >= _MOST_OBJECTS
        if _is(part, _ATOMS) or id(part) in seen or (too_far and not is_generator):
            return False
        if _is(part, FunctionType | type) and not in_turn:
            code.append((path, part, depth))
            return False
        seen.add(id(part))
        found.append((path, part))
        if is_generator or (depth and skip(part)):
            return is_generator
        depth += _CALL if _is(part, FunctionType) else 1
        met = [visit(path + name, inner, depth) for name, inner in _items(part, whole=False)]
        more = _items(part, whole=True) if any(met) else []
        return any(
            met + [visit(path + name, inner, depth) for name, inner in more + _members(part)]
        )

    # Code comes last, so that it cannot use up the limit before the owner's data has been seen.
    visit("", owner, 0, in_turn=True)
    while code:
        visit(*code.popleft(), in_turn=True)
    return found


def attributes_of(part: Any) -> list[tuple[str, Any]]:
    """An object's own attributes, those in slots too."""
    found: list[tuple[str, Any]] = []
    with suppress(AttributeError):
        found += object.__getattribute__(part, "__dict__").items()
    for kind in type(part).__mro__:
        for name, slot in list(vars(kind).items()) if "__slots__" in vars(kind) else ():
            if _is(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found.append((name, slot.__get__(part)))
    return found


def settings_of(part: Any) -> dict[str, Any]:
    """Its attributes that are plain numbers or text."""
    held = list(getattr(part, "__dict__", {}).items())
    return {name: value for name, value in held if type(value) in _PLAIN}


def _is(part: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not wake a lazy proxy by asking for its `__class__`."""
    return issubclass(type(part), kinds)


def _is_owned_generator(part: Any) -> bool:
    if not _is(part, _KINDS) or _is(part, random.SystemRandom):
        return False
    return id(part) not in global_generators()


def _items(part: Any, whole: bool) -> list[tuple[str, Any]]:
    # The built-in types' own methods: those of a subclass may read files.
    kind: Any = next((k for k in (dict, list, tuple, deque) if _is(part, k)), None)
    if kind is None:
        return []
    pairs = dict.items(part) if kind is dict else enumerate(kind.__iter__(part))
    opened = list(islice(pairs, None if whole or kind.__len__(part) <= _SHORT else _SAMPLED))
    return [
        (f"[{key if _is(key, int | str) else number}]", item)
        for number, (key, item) in enumerate(opened)
    ]


def _members(part: Any) -> list[tuple[str, Any]]:
    if _is(part, FunctionType):
        return list(_used_by(part))
    if _is(part, MethodType | BuiltinMethodType):
        return [(".self", part.__self__), (".function", getattr(part, "__func__", None))]
    if _is(part, partial):
        return [(".function", part.func), (".args", part.args), (".keywords", part.keywords)]
    if _is(part, staticmethod | classmethod):
        return [("", part.__func__)]
    if _is(part, property):
        return [("", part.fget)]
    if _is(part, type):
        kinds = [kind for kind in part.__mro__ if _package(kind) not in _LIBRARIES]
        held = [pair for kind in kinds for pair in list(vars(kind).items())]
        return [(f".{n}", value) for n, value in held if _is(value, FunctionType) or n[:2] != "__"]
    return [(f".{name}", value) for name, value in (*attributes_of(part), ("class", type(part)))]


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A function's defaults and closure, and what it names in its module or an imported one."""
    if _package(function) in _LIBRARIES:
        return
    yield ".defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield f".{name}", cell.cell_contents
    names = list(dict.fromkeys(_names(function.__code__)))
    spaces = [function.__globals__]
    for space in spaces:  # grows as it goes
        for name in filter(space.__contains__, names):
            value = space[name]
            if _is(value, ModuleType):
                if all(vars(value) is not known for known in spaces):
                    spaces.append(vars(value))
            elif _is(value, FunctionType | type):
                # Other packages' code, or all the classes of this one, would lead everywhere.
                near = _package(value) == _package(function) and not _is(value, type)
                if near or value.__module__ == function.__module__:
                    yield f".{name}", value
            else:
                yield f".{name}", value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]
