"""Lending the global generators of `random`, NumPy and torch to other people's code.

Datasets and samplers draw from those generators. They get them seeded, and the training loop gets
its own streams back as they were.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch

from seekloader.core.keys import derive_key

_MASK = 2**32 - 1  # NumPy's and torch's generators use only 32 bits of a seed.
_SPREAD = 0x9E3779B1  # odd, so that the positions of an epoch get distinct seeds


class Streams(NamedTuple):
    """The states of the three global generators."""

    python: Any
    numpy: Any
    torch: torch.Tensor


def get_streams() -> Streams:
    return Streams(
        random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    )


def set_streams(streams: Streams) -> None:
    random.setstate(streams.python)
    np.random.set_state(streams.numpy)
    torch.default_generator.set_state(streams.torch)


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
        super().__enter__()
        set_streams(self._own)

    def __exit__(self, *error: object) -> None:
        self._own = get_streams()
        super().__exit__(*error)
