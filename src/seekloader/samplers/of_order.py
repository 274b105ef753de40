"""The sampler of somebody's `Order`, and the checks that keep a faulty one from being trusted.

Splitting and resuming rest on an order being a pure function. So it is tried on two copies before
use, and whenever it is asked for indices, it is asked for a few of them again.
"""

import dataclasses
import hashlib
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import partial
from numbers import Number
from os import PathLike
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from seekloader.errors import START_OVER, StateError, show, whole_number
from seekloader.objects.copies import as_is, copy_for_look, is_only_referred_to
from seekloader.objects.recognise import length_of
from seekloader.objects.walk import attributes_of
from seekloader.orders.extension import Order
from seekloader.orders.keys import Indices, digest, draw_below
from seekloader.orders.order import NativeOrder, ResultCache
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.traversal import Traversal
from seekloader.seeding.rng import where_generators_stand
from seekloader.state.format import State

MAX_SEARCHED = 2**27
"""The longest epoch that is searched for excluded rows."""
_TRIALS = ((1, 0), (1, 1), (2, 1))  # seeds and epochs. With the next, part of the state format.
_TRIED_POSITIONS = 32
_ASKED_AGAIN = 8
_OUTCOME = "its indices"  # No attribute has such a name.
_DEEPEST, _SHORT_TEXT, _MAPPED_ROWS = 8, 64, 4096
_SCALARS = (str, bytes, Number, np.generic, Enum, PathLike, range, slice, type(None))


class CheckedOrder(NativeOrder):
    """It runs a copy of `given`, which nothing else can change."""

    def __init__(self, given: Order) -> None:
        self.given, self.name = given, type(given).__name__
        if not hasattr(given, "size"):
            raise TypeError(f"{self.name}.__init__ must call super().__init__(len(dataset)).")
        size = whole_number(f"{self.name}.size", given.size)
        super().__init__(size, whole_number(f"{self.name}.length", getattr(given, "length", size)))
        self.kind = f"Order {self.name}"
        self._copy, self._unchanged = _copy_of(given), ResultCache[None]()
        before = _settings(given)
        outcome = self._try_out()
        after = _settings(self._copy)
        self._caches = {name for name in before | after if before.get(name) != after.get(name)}
        self._settings = _without(before, self._caches)
        self._params = self._settings | {"length": self.length, _OUTCOME: outcome}

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if not positions.size:
            return positions
        self._unchanged.get(self._check_unchanged, seed, epoch)
        indices = self._ask(self._copy, seed, epoch, positions)
        some = slice(None, None, -max(len(positions) // _ASKED_AGAIN, 2))
        self._ask_again(self._copy, seed, epoch, positions[some], indices[some])
        return indices

    @property
    def repeats(self) -> bool:
        return True  # for all that is known

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        """It never gives up, since other samples in the excluded ones' places would be repeats."""
        return self.search(seed, epoch, rows)

    def params(self) -> dict[str, Any]:
        return self._params

    def _try_out(self) -> str:
        """Raise if it shows itself to be no pure function. Else return a digest of what it gave."""
        if not self.length:
            return ""
        ends = np.arange(min(self.length, _TRIED_POSITIONS))
        spread = draw_below(np.arange(2 * _TRIED_POSITIONS), self.length, 0)
        positions = np.unique(np.concatenate([ends, spread, self.length - 1 - ends]))
        found, draws = [], []
        for trial in _TRIALS:
            stood = where_generators_stand()
            found.append(self._ask(self._copy, *trial, positions))
            draws.append(where_generators_stand() != stood)
        if all(draws):  # Now and then, it may have been another thread.
            raise self._impure("uses a global generator")
        # What a cache hides in one copy shows in another that is asked in another order.
        other = _copy_of(self.given)
        for trial, indices in zip(_TRIALS[::-1], found[::-1], strict=True):
            self._ask_again(other, *trial, positions[:0:-1], indices[:0:-1])
        middle = slice(len(positions) // 2, len(positions) // 2 + 1)
        self._ask_again(other, *_TRIALS[0], positions[middle], found[0][middle])
        return digest(np.concatenate(found))

    def _ask(self, order: Order, seed: int, epoch: int, positions: Indices) -> Indices:
        given = order.indices(seed, epoch, positions.copy())
        try:
            indices = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
        except (TypeError, ValueError):
            indices = np.array(None)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"{self.name}.indices must return integers, but gave {show(given)}.")
        if indices.shape != positions.shape:
            raise ValueError(
                f"{self.name}.indices must return one index for each position, but gave shape "
                f"{indices.shape} for {len(positions)} positions."
            )
        if (outside := np.flatnonzero((indices < 0) | (indices >= self.size))).size:
            raise ValueError(
                f"{self.name}.indices gave index {indices[outside[0]]} for position "
                f"{positions[outside[0]]} of epoch {epoch}, but its size is {self.size}."
            )
        return indices.astype(np.int64)

    def _ask_again(
        self, order: Order, seed: int, epoch: int, positions: Indices, before: Indices
    ) -> None:
        again = self._ask(order, seed, epoch, positions) if positions.size else before
        if (odd := np.flatnonzero(again != before)).size:
            raise self._impure(
                f"gave index {before[odd[0]]} for position {positions[odd[0]]} of epoch {epoch}, "
                f"and {again[odd[0]]} when it was asked again"
            )

    def _impure(self, fault: str) -> ValueError:
        return ValueError(
            f"{self.name}.indices {fault}, so ranks and resumed runs would repeat and lose rows. "
            "An index may depend only on the seed, the epoch and its own position, whichever "
            "others are asked with it or before it. Shuffle with self.permute(positions, size, "
            "seed, epoch), and key any cache by both seed and epoch."
        )

    def _check_unchanged(self, seed: int, epoch: int) -> None:
        now, then = _without(_settings(self.given), self._caches), self._settings
        if changed := [name for name in now | then if now.get(name) != then.get(name)]:
            raise RuntimeError(
                f"{self.name}.{changed[0]} has changed since the loader was built, which works "
                "with a copy. Make the change depend on the epoch that indices() is given, or "
                "build a new loader. If it has no say in the order, define params() without it."
            )


class _OrderTraversal(Traversal):
    def restore(self, state: State) -> None:
        """A setting that the order's author has since taken out of `params` no longer counts."""
        saved, here = state.identity, self.sampling.identity()
        if (saved.kind, saved.size) == (here.kind, here.size):
            for name, value in here.params.items():
                if name != _OUTCOME and (name not in saved.params or saved.params[name] != value):
                    raise StateError(
                        f"This state was saved for an {here.kind} with other settings: {name!r} "
                        f"was {show(saved.params.get(name))} and is now {show(value)}. Build it as "
                        "in the saved run. If that has no say in the order, define params() "
                        f"without it. {START_OVER}"
                    )
            params = here.params | {_OUTCOME: saved.params.get(_OUTCOME)}
            state = state._replace(identity=saved._replace(params=params))
        super().restore(state)

    def exclude(self, rows: Indices) -> None:
        if rows.size and (length := self.sampling.length() or 0) > MAX_SEARCHED:
            raise ValueError(
                f"exclude() has to search each epoch of an Order for the rows. This one has "
                f"{length} samples, and the limit is {MAX_SEARCHED}. Leave them out in the order."
            )
        super().exclude(rows)


class OrderSampler(NativeSampler[int]):
    """What `loader.sampler` is if the loader was given an `Order`."""

    _traversal_type = _OrderTraversal

    def __init__(self, order: Order) -> None:
        self._order = CheckedOrder(order)
        super().__init__(OrderSampling(self._order), None, None)

    @property
    def order(self) -> Order:
        """The order that was given."""
        return self._order.given

    def _join_loader(self, rows: int | None, batched: bool, shard: bool | None) -> Traversal:
        if rows not in (None, 0, self._order.size):
            raise ValueError(
                f"The size of this {self._order.name} is {self._order.size}, but the dataset has "
                f"{rows} rows. Call super().__init__(len(dataset), length), where length is the "
                "samples of an epoch."
            )
        return super()._join_loader(rows, batched, shard)


# An order's settings, in a form that is equal in every process.


def _copy_of(order: Order) -> Order:
    values = (value for _, value in attributes_of(order))
    shared = (v for v in values if isinstance(v, np.memmap) or _parts(v, type(order)) is None)
    return copy_for_look(order, as_is(*shared))


def _without(settings: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _settings(order: Order) -> dict[str, Any]:
    found = _without(order.params(), {"size", "length"})
    return {str(name): _as_json(value, type(order)) for name, value in found.items()}


def _as_json(value: Any, author: type, depth: int = _DEEPEST) -> Any:
    """A small value itself, and a digest of any other."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value)
    if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
        return value
    if kind is str and len(value) <= _SHORT_TEXT:
        return value
    hasher = hashlib.blake2b(digest_size=8)
    for text in _texts(value, author, depth):
        hasher.update(f"{text},".encode(errors="backslashreplace"))
    return hasher.hexdigest()


def _texts(value: Any, author: type, depth: int) -> Iterator[str]:
    parts = _parts(value, author)
    if isinstance(value, _SCALARS):
        yield repr(value.item() if isinstance(value, np.generic) else value)
    elif parts is None or not depth:
        yield f"{getattr(value, '__qualname__', type(value).__name__)} {length_of(value)}"
    elif isinstance(parts, np.ndarray):
        yield f"{parts.shape} {digest(parts.ravel())}"
    elif {*map(type, parts)} <= {int, float, bool, str}:
        yield repr(sorted(map(repr, parts)) if isinstance(value, Set) else parts)
    else:
        texts = [repr(_as_json(part, author, depth - 1)) for part in parts]
        yield from sorted(texts) if isinstance(value, Set) else texts


def _parts(value: Any, author: type) -> list[Any] | np.ndarray[Any, Any] | None:
    """What it consists of. None for what is no setting, such as a dataset or a logger."""
    if isinstance(value, (*_SCALARS, type)) or is_only_referred_to(value):
        return None
    if isinstance(value, np.memmap):  # It may be the whole corpus.
        return np.array(value[:: len(value) // _MAPPED_ROWS + 1])
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else [array.tolist()]
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, Sequence | Set):
        return list(value)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, value.__defaults__, *cells]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__qualname__]
    packages = {kind.__module__.partition(".")[0] for kind in (type(value), author)}
    is_record = dataclasses.is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
    if is_record or (len(packages) == 1 and length_of(value) is None):
        return [type(value).__name__, dict(attributes_of(value))]
    return None
