"""Lending the global generators of `random`, NumPy and torch to other people's code.

Datasets and samplers draw from those generators. They get them seeded, and the training loop gets
its own streams back as they were. So it is with the generators that a dataset owns, which the loop
or a sampler may draw from too.
"""

import ctypes
import math
import pickle
import random
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from seekloader.objects.generators import get_state, reseed, same_state, set_state, watch_spawns
from seekloader.orders.keys import derive_key

T = TypeVar("T")

_MASK = 2**32 - 1  # NumPy's and torch's generators use only 32 bits of a seed.
_SPREAD = 0x9E3779B1  # odd, so that the positions of an epoch get distinct seeds
_NUMPY: Any = np.random  # Its annotations lack the documented get_ and set_bit_generator.
_NAMES = ("python", "numpy", "torch", "seed_fn", "owned")


Streams = tuple[Any, Any, torch.Tensor, Any]
"""The states of the global generators of `random`, NumPy, torch and CUDA, in this process."""


def get_streams() -> Streams:
    python = random.getstate() if _PYTHON_WORDS is None else (_PYTHON_WORDS.raw, _PYTHON.gauss_next)
    words = _numpy_memory(generator := _NUMPY.get_bit_generator())
    numpy = np.random.get_state(legacy=False) if words is None else (words.raw, _WAITING_NORMAL.raw)
    cuda = None
    if _CUDA.is_initialized():  # A process that has not started CUDA is not made to.
        device = torch.cuda.current_device()
        cuda = device, _cuda_generator(device).get_state()
    return python, (generator, words, numpy), _TORCH.get_state(), cuda


def set_streams(streams: Streams) -> None:
    python, (generator, words, numpy), torch_, cuda = streams
    if _PYTHON_WORDS is None:
        random.setstate(python)
    else:
        _PYTHON_WORDS.raw, _PYTHON.gauss_next = python
    if _NUMPY.get_bit_generator() is not generator:
        _NUMPY.set_bit_generator(generator)
    if words is None:
        np.random.set_state(numpy)
    else:
        words.raw, _WAITING_NORMAL.raw = numpy
    _TORCH.set_state(torch_)
    if cuda is not None:
        _cuda_generator(cuda[0]).set_state(cuda[1])


def _comparable(streams: Streams) -> bytes:
    python, numpy, torch_, cuda = streams
    return pickle.dumps((python, numpy[2], torch_.numpy().tobytes(), cuda and cuda[1].tolist()))


def _cuda_generator(device: int) -> torch.Generator:
    return torch.cuda.default_generators[device]


# The getters and setters of `random` and NumPy convert 624 words one by one, which takes as long as
# reading a small batch. So the words are copied at once, where they are found to lie as expected.


def _python_memory(generator: Any) -> Any:
    """A `random.Random`'s position and words, in place. None if they are not where we expect."""
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return None
    *words, position = generator.getstate()[1]
    expected, start = struct.pack(f"i{len(words)}I", position, *words), object.__basicsize__
    if start + len(expected) > type(generator).__basicsize__:
        return None
    return _memory_holding(expected, id(generator) + start)


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _memory_holding(expected: bytes, address: int) -> Any:
    memory = _memory(address, len(expected))
    return memory if memory.raw == expected else None


def _normal_memory(generator: Any) -> Any:
    """Where a `RandomState` keeps the second of a pair of normal draws. None if it is not found."""
    if sys.implementation.name != "cpython" or type(generator) is not np.random.RandomState:
        return None
    start, size = _normal_place()
    return None if start < 0 else _memory(id(generator) + start, size)


@cache
def _normal_place() -> tuple[int, int]:
    probe, expected = _NUMPY.RandomState(0), struct.pack("id", 1, math.pi)
    probe.set_state(("MT19937", [1] * 624, 0, 1, math.pi))
    return ctypes.string_at(id(probe), type(probe).__basicsize__).find(expected), len(expected)


_PYTHON: Any = getattr(random.getstate, "__self__", None)
_seed_python = super(random.Random, _PYTHON).seed  # what `random.seed` calls for an integer
_seed_numpy, _TORCH, _CUDA = np.random.seed, torch.default_generator, torch.cuda
_PYTHON_WORDS = _python_memory(_PYTHON)
_WAITING_NORMAL = _normal_memory(getattr(np.random.standard_normal, "__self__", None))


@lru_cache(maxsize=256)
def _numpy_memory(generator: Any) -> Any:
    """A Mersenne Twister's words and position, in place. None if they are not where we expect."""
    if type(generator) is not np.random.MT19937 or _WAITING_NORMAL is None:
        return None
    state = generator.state["state"]
    expected = state["key"].tobytes() + bytes(ctypes.c_int(state["pos"]))
    return _memory_holding(expected, generator.ctypes.state_address)


Owned = Sequence[tuple[Any, int]]
"""Generators beside the global ones, each with a number that keeps its draws apart."""
_Loans = dict[int, "KeptState"]


class _Lent(threading.local):
    loans: _Loans | None = None
    """The owned generators that the innermost context has seeded, with their states before."""


_LENT = _Lent()
_seeds_every_device = False


def seed_every_device() -> None:
    """For a process with no loop to give streams back to: seed accelerators yet to start, too."""
    global _seeds_every_device
    _seeds_every_device = True


def _seed_torch(seed: int) -> None:
    if not _seeds_every_device:
        _TORCH.manual_seed(seed)
        if _CUDA.is_initialized():
            torch.cuda.manual_seed(seed)
        return
    # Torch notes the seed of a device that has not started with a stack, which is slow to format.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


class Seeder:
    """Seeds the global generators and `owned()` for each place of one epoch, then calls `also`."""

    def __init__(
        self,
        seed: int,
        epoch: int,
        purpose: str,
        also: Callable[[int], object] | None = None,
        owned: Callable[[], Owned] = tuple,
    ) -> None:
        # All three are Mersenne Twisters, and one seed would give NumPy and torch one stream.
        self._keys = [derive_key(seed, epoch, purpose, name) for name in _NAMES]
        self._also, self._owned = also, owned

    def seed(self, place: int) -> None:
        python, numpy, torch_, own, owned = self._keys
        offset = place * _SPREAD
        _seed_python(python + offset)
        _PYTHON.gauss_next = None
        _seed_numpy((numpy + offset) & _MASK)
        _seed_torch((torch_ + offset) & _MASK)
        for generator, key in self._owned():
            if (loans := _LENT.loans) is not None and id(generator) not in loans:
                loans[id(generator)] = KeptState(generator)
            reseed(generator, owned + key + offset)
        if self._also is not None:
            self._also((own + offset) & _MASK)


class KeptState:
    """An owned generator's state at some moment, and what it had spawned."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._memory = generator, _memory_of(generator)
        self._state, self._take_back_spawns = self._now(), watch_spawns(generator)

    def _now(self) -> Any:
        memory = self._memory
        return get_state(self._generator) if memory is None else (memory[0].raw, memory[1].raw)

    def put_back(self) -> None:
        self._take_back_spawns()
        if self._memory is None:
            set_state(self._generator, self._state)
        else:
            self._memory[0].raw, self._memory[1].raw = self._state

    def take_back_draws(self) -> bool:
        """Like `put_back`, and say whether there were any."""
        has_spawned, has_drawn = self._take_back_spawns(), not same_state(self._state, self._now())
        if has_drawn:
            self.put_back()
        return has_spawned or has_drawn


def _memory_of(generator: Any) -> tuple[Any, Any] | None:
    """A `RandomState`'s words and its waiting normal draw, in place."""
    if type(generator) is not np.random.RandomState:
        return None
    words, normal = _numpy_memory(generator._bit_generator), _normal_memory(generator)
    return None if words is None or normal is None else (words, normal)


def _return_loans(loans: _Loans, outer: _Loans | None) -> None:
    _LENT.loans = outer
    for kept in reversed(loans.values()):
        kept.put_back()


class Borrowed:
    """A context in which the global generators may be used and seeded freely."""

    _saved: tuple[Streams, _Loans, _Loans | None] | None = None

    def __enter__(self) -> None:
        loans: _Loans = {}
        self._saved = get_streams(), loans, _LENT.loans
        _LENT.loans = loans

    def __exit__(self, *error: object) -> None:
        self._give_back()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Like `with`, but it also gives the generators back if Ctrl-C lands on entry or exit."""
        try:
            with self:
                return function(*args)
        except BaseException:
            self._give_back()
            raise

    def _give_back(self) -> None:
        if self._saved is not None:
            set_streams(self._saved[0])
            _return_loans(*self._saved[1:])
            self._saved = None


def borrowing(function: Callable[..., T], *args: Any) -> T:
    """`Borrowed().call`, for what runs once for each batch."""
    saved, outer = get_streams(), _LENT.loans
    loans: _Loans = {}
    try:
        _LENT.loans = loans
        result = function(*args)
        set_streams(saved)
        _LENT.loans = outer
        if loans:
            _return_loans(loans, outer)
    except BaseException:
        set_streams(saved)
        _return_loans(loans, outer)
        raise
    return result


class PrivateStreams(Borrowed):
    """A context whose global generators go on from where they were when it was last left."""

    def __init__(self, seeder: Seeder, place: int = 0) -> None:
        with Borrowed():
            seeder.seed(place)
            self._own = self._seeded = get_streams()

    @property
    def used(self) -> bool:
        """Whether anything has been drawn in it."""
        return _comparable(self._own) != _comparable(self._seeded)

    def __enter__(self) -> None:
        super().__enter__()
        set_streams(self._own)

    def __exit__(self, *error: object) -> None:
        self._own = get_streams()
        super().__exit__(*error)


def where_generators_stand() -> int:
    """A number that changes with every draw from a global generator."""
    return hash(_comparable(get_streams()))
