"""The generators that a dataset or `collate_fn` owns, which `rng` seeds like the global ones."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, Sampler

from seekloader.objects.generators import (
    find_generators,
    frozen_state,
    reseed,
)
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a
from seekloader.objects.values import same
from seekloader.objects.walk import attributes_of, search
from seekloader.orders.keys import derive_key
from seekloader.seeding.rng import KeptState, Owned

T = TypeVar("T")

_AUGMENTERS = ("albumentations", "albumentationsx", "monai", "imgaug", "kornia", "torchvision")
_TRANSFORMS = ("transform", "transforms")


class NoiseGenerators:
    """Those of one process, looked for when they are first needed.

    Each has a key from the way to it, so its own seed has no say. Generators that stand alike get
    one key, since that is how an image's transform and its mask's are kept in step.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._found: Owned | None = None
        self._keys: dict[int, tuple[Any, int]] = {}
        self._saved: Owned = ()
        self._idle: list[Any] = []  # left unseeded, until a reading draws from them
        self._drawn: set[int] | None = None  # the others' ids. None: all are seeded.
        self._seeded: Owned = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has its own copies of the modules' variables."""
        return NoiseGenerators, (self._dataset, self._collate_fn)

    def forget(self) -> None:
        self._found = None

    def found(self) -> Owned:
        if self._found is None:
            self._found = self._search()
            self._sort()
        return self._seeded

    def _sort(self) -> None:
        found, drawn = self._found or (), self._drawn
        self._seeded = [pair for pair in found if drawn is None or id(pair[0]) in drawn]
        self._idle = [each for each, _ in found if drawn is not None and id(each) not in drawn]

    def seed_none(self) -> None:
        """From now on, a generator is seeded only once `read_watching` has seen a draw from it."""
        self._drawn = set()
        self._sort()

    def seed_all(self) -> None:
        self._drawn = None
        self._sort()

    @property
    def any_idle(self) -> bool:
        return bool(self._idle)

    def read_watching(self, read: Callable[[], T], search_again: bool) -> tuple[T, bool]:
        """Read, and say whether that drew from an unseeded one, so that it must be done again.

        Such a reading may draw an order or a split that all workers and runs must share. With
        `search_again`, it may also have made the generator.
        """
        self.found()
        before = [(each, KeptState(each)) for each in self._idle]
        try:
            result = read()
        finally:
            drawn = [each for each, kept in before if kept.take_back_draws()]
        if search_again:
            self.forget()
            self.found()
            known = {id(each) for each, _ in before}
            drawn += [each for each in self._idle if id(each) not in known]
        if drawn and self._drawn is not None:
            self._drawn.update(map(id, drawn))
            self._sort()
        return result, bool(drawn)

    def seed_saved(self, *reader: int) -> None:
        """Seed those that the dataset's own state holds, which then run on from batch to batch.

        Every rank and worker has a copy of them, and would repeat the others' draws.
        """
        self.found()
        for generator, key in self._saved:
            reseed(generator, derive_key(*reader, key))

    def _search(self) -> Owned:
        dataset, named = self._dataset, noise_generators(self._dataset, self._collate_fn)
        alike: dict[tuple[type, bytes], int] = {}
        for path, generator in named.items():
            key = alike.setdefault((type(generator), frozen_state(generator)), derive_key(path))
            self._keys.setdefault(id(generator), (generator, key))
        found = [self._keys[id(generator)] for generator in named.values()]
        self._keys = {id(pair[0]): pair for pair in found}
        if has_state(dataset) and not isinstance(dataset, IterableDataset):
            self._saved = _in_state(dataset, found)
        return [pair for pair in found if pair not in self._saved]


def noise_generators(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    """By the ways to them. A stream's are only those of its transforms.

    It may shuffle with any other, and workers or ranks that shuffle differently lose rows.
    `collate_fn` may be a tuple of the functions that make a batch.
    """
    found = find_generators({"dataset": dataset, "collate_fn": collate_fn}, _makes_no_noise)
    if not (found and isinstance(dataset, IterableDataset)):
        return found
    held = (pair for _, part in search(dataset, _makes_no_noise) for pair in attributes_of(part))
    transforms = {id(value) for name, value in held if name.lstrip("_") in _TRANSFORMS}
    transforms |= set(map(id, _flattened(collate_fn)))
    if is_a(dataset, "ShardedStream", of=("seekloader",)):
        transforms |= set(map(id, _flattened(dataset.transform)))  # type: ignore[attr-defined]

    def is_transform(part: Any) -> bool:
        packages = (str(kind.__module__).partition(".")[0] for kind in type(part).__mro__)
        known = any(package in _AUGMENTERS for package in packages)
        return (known and callable(part)) or id(part) in transforms

    own = set(map(id, find_generators(dataset, is_transform).values()))
    return {path: generator for path, generator in found.items() if id(generator) not in own}


def _flattened(value: Any) -> list[Any]:
    if type(value) is not tuple:
        return [value]
    return [each for part in value for each in _flattened(part)]


def _makes_no_noise(part: Any) -> bool:
    """A bound method or a module may lead back to a loader or its sampler."""
    return issubclass(type(part), DataLoader | Sampler) or is_a(part, "Trainer")


def _in_state(dataset: Any, generators: Owned) -> Owned:
    """Those that show in the dataset's `state_dict`."""

    def snapshot() -> Any:
        return pickle.loads(pickle.dumps(dataset.state_dict()))

    saved = []
    for generator, key in generators:
        kept = KeptState(generator)
        with suppress(Exception):
            state = snapshot()
            try:
                reseed(generator, key + 1)
                if not same(state, snapshot()):
                    saved.append((generator, key))
            finally:
                kept.put_back()
    return saved
