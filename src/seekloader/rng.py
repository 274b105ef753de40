"""Lending the global generators of `random`, NumPy and torch to other people's code.

Datasets and samplers draw from those generators. They get them seeded, and the training loop gets
its own streams back as they were.
"""

import ctypes
import random
import struct
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from seekloader.core.keys import derive_key

_MASK = 2**32 - 1  # NumPy's and torch's generators use only 32 bits of a seed.
_SPREAD = 0x9E3779B1  # odd, so that the positions of an epoch get distinct seeds
_NUMPY: Any = np.random  # Its annotations lack the documented get_ and set_bit_generator.
_ANY_WORDS = {"bit_generator": "MT19937", "state": {"key": [1] * 624, "pos": 0}}


class Streams(NamedTuple):
    """The states of the three global generators, for this process alone."""

    python: Any
    numpy: Any
    torch: torch.Tensor


def get_streams() -> Streams:
    streams = _take_streams()
    _set_numpy(streams.numpy)
    return streams


def set_streams(streams: Streams) -> None:
    _set_python(streams.python)
    _set_numpy(streams.numpy)
    torch.default_generator.set_state(streams.torch)


def _take_streams() -> Streams:
    """Like `get_streams`, but NumPy's generator may be left anywhere."""
    return Streams(_get_python(), _take_numpy(), torch.default_generator.get_state())


# The getters and setters of `random` and NumPy convert 624 words one by one, which takes as long as
# reading a small batch. So the words are copied at once, where they are found to lie as expected.


def _get_python() -> Any:
    if _PYTHON_WORDS is None:
        return random.getstate()
    return _PYTHON_WORDS.raw, _PYTHON.gauss_next


def _set_python(saved: Any) -> None:
    if _PYTHON_WORDS is None:
        random.setstate(saved)
    else:
        _PYTHON_WORDS.raw, _PYTHON.gauss_next = saved


def _python_memory(generator: Any) -> Any:
    """A `random.Random`'s position and words, in place. None if they are not where we expect."""
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return None
    *words, position = generator.getstate()[1]
    expected, start = struct.pack(f"i{len(words)}I", position, *words), object.__basicsize__
    if start + len(expected) > type(generator).__basicsize__:
        return None
    return _memory_holding(expected, id(generator) + start)


def _memory_holding(expected: bytes, address: int) -> Any:
    memory = (ctypes.c_char * len(expected)).from_address(address)
    return memory if memory.raw == expected else None


_PYTHON: Any = getattr(random.getstate, "__self__", None)
_PYTHON_WORDS = _python_memory(_PYTHON)


class _Twister(NamedTuple):
    generator: Any
    words: bytes
    gaussian: float | None
    """Normal draws are made in pairs. This is the second, if it is still waiting."""


def _take_numpy() -> Any:
    generator = _NUMPY.get_bit_generator()
    memory = _numpy_memory(generator)
    if memory is None:
        return generator, np.random.get_state(legacy=False)
    words = memory.raw
    draw = np.random.standard_normal()  # It uses no words if it was waiting.
    return _Twister(generator, words, draw if memory.raw == words else None)


def _set_numpy(saved: Any) -> None:
    _NUMPY.set_bit_generator(saved[0])  # This also forgets a waiting Gaussian.
    if not isinstance(saved, _Twister):
        np.random.set_state(saved[1])
        return
    if saved.gaussian is not None:
        state: Any = {**_ANY_WORDS, "has_gauss": 1, "gauss": saved.gaussian}
        np.random.set_state(state)
    _numpy_memory(saved.generator).raw = saved.words


@lru_cache(maxsize=4)
def _numpy_memory(generator: Any) -> Any:
    """A Mersenne Twister's words and position, in place. None if they are not where we expect."""
    if type(generator) is not np.random.MT19937:
        return None
    state = generator.state["state"]
    expected = state["key"].tobytes() + bytes(ctypes.c_int(state["pos"]))
    return _memory_holding(expected, generator.ctypes.state_address)


class Seeder:
    """Seeds the global generators for each place of one epoch."""

    def __init__(self, seed: int, epoch: int, purpose: str) -> None:
        # All three are Mersenne Twisters, and one seed would give NumPy and torch one stream.
        self._keys = [derive_key(seed, epoch, purpose, name) for name in Streams._fields]

    def seed(self, place: int) -> None:
        python, numpy, torch_ = self._keys
        offset = place * _SPREAD
        random.seed(python + offset)
        np.random.seed((numpy + offset) & _MASK)
        torch.default_generator.manual_seed((torch_ + offset) & _MASK)


class Borrowed:
    """A context in which the global generators may be used and seeded freely."""

    def __enter__(self) -> None:
        self._saved = get_streams()

    def __exit__(self, *error: object) -> None:
        set_streams(self._saved)


class PrivateStreams(Borrowed):
    """A context whose global generators go on from where they were when it was last left."""

    def __init__(self, seeder: Seeder, place: int = 0) -> None:
        with Borrowed():
            seeder.seed(place)
            self._own = get_streams()

    def __enter__(self) -> None:
        self._saved = _take_streams()
        set_streams(self._own)

    def __exit__(self, *error: object) -> None:
        self._own = _take_streams()
        super().__exit__(*error)
