"""Finding the random generators that other people's objects own, and saving their states."""

import hashlib
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

_KINDS = (
    *(torch.Generator, random.Random),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
_ATOMS = (type(None), int, float, str, bytes, np.generic, ModuleType, GetSetDescriptorType)
_CONTAINERS = (dict, list, tuple, deque)
_PLAIN = frozenset((bool, int, float, str))
_LIBRARIES = (
    *("builtins", "abc", "collections", "typing", "numpy", "torch", "seekloader"),
    # The code of these leads to a generator that only names files and locks.
    *("datasets", "multiprocessing", "tempfile"),
)
_SHORT, _SAMPLED, _DEEPEST, _MOST_OBJECTS = 32, 4, 32, 20_000
_CALL = 14  # A step into a function counts for this much depth: each leads to many more.
_IN_MODULE = _DEEPEST - 10  # the depth at which a module's variables stand
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def find_generators(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """The generators of torch, NumPy and `random` that `owner` can draw from, but the global ones.

    Each is named by the way to it, which is the same in every process. See `parts_of` for where
    they are looked for.
    """
    return {path: part for path, part in parts_of(owner, skip) if _is_owned_generator(part)}


def renamed(path: str, found: dict[str, Any]) -> str:
    """Which of `found` a saved `path` means. It may lead to a module's variable through code."""
    ends = (name for name in found if name[0] == "@" and path.endswith(name[name.index(":") + 1 :]))
    return path if path in found else max(ends, key=len, default=path)


def is_generator(part: Any) -> bool:
    return _is(part, _KINDS) and not _is(part, random.SystemRandom)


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


def frozen_state(generator: Any) -> bytes:
    state = get_state(generator)
    return state if isinstance(state, bytes) else pickle.dumps(state)


def reseed(generator: Any, seed: int) -> None:
    """Seed it in place, since others may hold it too."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed % 2**32)
    elif isinstance(generator, np.random.RandomState):
        if type(bits := generator._bit_generator) is np.random.MT19937:
            generator.seed(seed % 2**32)
        else:
            generator.set_state(np.random.RandomState(type(bits)(seed % 2**64)).get_state(False))
    else:
        bits = getattr(generator, "bit_generator", generator)
        if spawner_of(bits) is not None:
            _set_spawner(bits, np.random.SeedSequence(seed % 2**64))
        if type(bits) is not np.random.PCG64:
            bits.state = type(bits)(seed % 2**64).state
            return
        # That of `default_rng`. To build one takes as long as reading a small batch.
        words = int.from_bytes(hashlib.blake2b(b"%d" % seed, digest_size=32).digest())
        state: Any = {"state": words >> 128, "inc": words % 2**128 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}


def spawner_of(generator: Any) -> np.random.SeedSequence | None:
    """What a NumPy generator's `spawn` seeds its children from. It is no part of the state."""
    if not isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return None
    bits: Any = getattr(generator, "bit_generator", generator)
    found = bits.seed_seq
    return found if type(found) is np.random.SeedSequence else None


def watch_spawns(generator: Any) -> Callable[[], bool]:
    """What gives a generator its spawner back as it is now, and says whether that has spawned."""
    spawner: Any = spawner_of(generator)
    if spawner is None:
        return bool
    children = spawner.n_children_spawned

    def take_back() -> bool:
        if spawned := bool(spawner.n_children_spawned != children):
            spawner.__init__(**{**spawner.state, "n_children_spawned": children})
        if spawner_of(generator) is not spawner:
            _set_spawner(getattr(generator, "bit_generator", generator), spawner)
        return spawned

    return take_back


def _set_spawner(bits: Any, spawner: np.random.SeedSequence) -> None:
    state = bits.state
    if np.__version__.startswith("1."):
        bits.__init__(spawner)
        bits.state = state
    else:
        bits.__setstate__((state, spawner))


def same_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(same_state(value, other.get(key)) for key, value in one.items())
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def parts_of(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[tuple[str, Any]]:
    """What `owner` holds at any depth, each with the way to it. No code of theirs is run.

    It follows attributes, items, bound methods and closures. Last come the variables of the modules
    that its code is from, whether that uses them or not; their ways begin with "@". It does not
    look inside a part that `skip` accepts. Of a long container it opens the first few items, and
    the others only if those hold a generator, so that millions of rows cost nothing.
    """
    found: list[tuple[str, Any]] = []
    seen: set[int] = set()
    code: deque[tuple[str, Any, int]] = deque()
    spaces: dict[int, dict[str, Any]] = {}

    def visit(path: str, part: Any, depth: int, in_turn: bool = False) -> bool:
        """Say whether a generator was met that had not been met before."""
        kind = type(part)
        if id(part) in seen or issubclass(kind, _ATOMS):
            return False
        is_function, is_bare = kind is FunctionType, kind is dict or kind is list or kind is tuple
        draws = not (is_function or is_bare) and issubclass(kind, _KINDS)
        if not draws and (depth >= _DEEPEST or len(found) >= _MOST_OBJECTS):
            return False
        if not in_turn and (is_function or issubclass(kind, type)):
            code.append((path, part, depth))
            return False
        seen.add(id(part))
        found.append((path, part))
        if draws or (depth and skip(part)):
            return draws
        if is_function and _package(part) not in _LIBRARIES:
            spaces.setdefault(id(part.__globals__), part.__globals__)
        depth += _CALL if is_function else 1
        if met := visit_each(path, _items(part, whole=False), depth):
            visit_each(path, _items(part, whole=True), depth)
        return (not is_bare and visit_each(path, _members(part), depth)) or met

    def visit_each(path: str, parts: list[tuple[str, Any]], depth: int) -> bool:
        met = False
        for name, part in parts:
            met |= visit(path + name, part, depth)
        return met

    # Code comes last, so that it cannot use up the limit before the owner's data has been seen.
    visit("", owner, 0, in_turn=True)
    while code:
        visit(*code.popleft(), in_turn=True)
    for path, value in _variables([*spaces.values()]):
        visit(path, value, _IN_MODULE, in_turn=True)
    while code:  # Of these variables, the classes are followed, but not all of their methods.
        path, part, depth = code.popleft()
        if _is(part, type) or part.__closure__:
            visit(path, part, depth, in_turn=True)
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
    return is_generator(part) and id(part) not in global_generators()


def _items(part: Any, whole: bool) -> list[tuple[str, Any]]:
    # The built-in types' own methods: those of a subclass may read files.
    kind: Any = type(part)
    if not issubclass(kind, _CONTAINERS):
        return []
    for base in _CONTAINERS:
        kind = base if issubclass(kind, base) else kind
    pairs = dict.items(part) if kind is dict else enumerate(kind.__iter__(part))
    opened = list(islice(pairs, None if whole or kind.__len__(part) <= _SHORT else _SAMPLED))
    return [
        (f"[{key if issubclass(type(key), (int, str)) else number}]", item)
        for number, (key, item) in enumerate(opened)
        if not issubclass(type(item), _ATOMS)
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
    """A function's defaults and closure."""
    if _package(function) in _LIBRARIES:
        return
    yield ".defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield f".{name}", cell.cell_contents


def _variables(spaces: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Those of some modules that may draw, and of the modules near them that these import."""
    known, direct = set(map(id, spaces)), len(spaces)
    for number, space in enumerate(spaces):  # grows as it goes
        module = str(space.get("__name__")).replace("__mp_main__", "__main__")
        is_own = not _is_installed(space.get("__file__"))
        for name, value in list(space.items()):
            if _is(value, _KINDS) or (is_own and name[:2] != "__" and _may_draw(value)):
                yield f"@{module}:.{name}", value
            elif number < direct and _is(value, ModuleType | FunctionType):
                other = vars(value) if _is(value, ModuleType) else value.__globals__
                is_near = str(other.get("__name__")).partition(".")[0] == module.partition(".")[0]
                if id(other) not in known and (is_near or (is_own and _is_programs(other))):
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
    if module is not None and _is_programs(vars(module)):
        return True
    plain = _is(value, dict | list | tuple | SimpleNamespace)
    return plain or (callable(value) and not _is(value, type))


def _is_programs(space: dict[str, Any]) -> bool:
    name, file = str(space.get("__name__")), space.get("__file__")
    if name.partition(".")[0] in _LIBRARIES:
        return False
    return name in ("__main__", "__mp_main__") or not (file is None or _is_installed(file))


@cache
def _is_installed(file: str | None) -> bool:
    return file is not None and (file.startswith(_INSTALLED) or "-packages" in file)


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]
