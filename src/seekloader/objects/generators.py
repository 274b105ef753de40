"""Finding the random generators that other people's objects own, and saving their states."""

import hashlib
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from seekloader.objects.walk import GENERATOR_TYPES, search


def find_generators(owner: Any, skip: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """The generators of torch, NumPy and `random` that `owner` can draw from, but the global ones.

    Each is named by its path. See `search` for where they are looked for.
    """
    return {path: part for path, part in search(owner, skip) if is_owned_generator(part)}


def renamed(path: str, found: dict[str, Any]) -> str:
    """Which of `found` a saved `path` means. It may lead to a module's variable through code."""
    ends = (name for name in found if name[0] == "@" and path.endswith(name[name.index(":") + 1 :]))
    return path if path in found else max(ends, key=len, default=path)


def is_generator(part: Any) -> bool:
    """Whether it has a state. It goes by `type`, so that no lazy proxy is woken."""
    kind = type(part)
    return issubclass(kind, GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)


def is_owned_generator(part: Any) -> bool:
    return is_generator(part) and id(part) not in global_generators()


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


def exchange_states(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Give each generator its state, and return the pairs that undo that."""
    before = [(generator, get_state(generator)) for generator, _ in pairs]
    for generator, state in pairs:
        set_state(generator, state)
    return before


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
