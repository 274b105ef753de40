"""Telling samples apart: a loader under check hands over their ids in place of its batches.

An id tensor has one line for each sample: a digest of the real batch, then the sample's id. Being a
tensor, it gets through workers, pinning and frameworks that slice batches, as the real batch would.

A map-style row's id is its index, unless the dataset differs by rank. Then indices do not compare,
and `choose_id_scheme` finds what does.
"""

import asyncio
import hashlib
import json
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from inspect import iscoroutine
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Subset

from seekloader.objects.recognise import length_of
from seekloader.tools.audit.parts import LoaderParts, plain_index

RowId = int | str
KeyFunction = Callable[[Any], Any]
IdScheme = Literal["index", "subset", "content"]
"""A row is known by its index, by its index under the Subsets, or by what it holds."""

_DIGEST, _ID = 8, 56
_DEPTH = 12
_PROBES = 8
_NEEDS_KEY = (
    "Pass a key (--key module:function): a function that returns a sample's id, such as "
    '`lambda sample: sample["id"]`.'
)


class RecordedBatch(NamedTuple):
    rows: list[RowId]
    values: bytes
    """A digest of what the loop would have trained on."""


def attach_ids(parts: LoaderParts, key: KeyFunction | None) -> Callable[[Any], RecordedBatch]:
    """Make the loader give id tensors, if it can. Returns the function that reads what it gives."""
    if key is not None and not parts.passes_batches_on:
        return lambda batch: RecordedBatch(_several(key(batch)), digest(batch))
    if key is None and parts.is_stream:
        name = type(parts.dataset if parts.is_dataloader else parts.innermost).__name__
        raise ValueError(f"{name} has no indices to tell its samples apart by. {_NEEDS_KEY}")
    innermost = parts.innermost
    if not isinstance(
        innermost.collate_fn, _IdCollate
    ):  # A factory may return one loader every time.
        index_log = _IndexLog(innermost.dataset, []) if key is None else None
        id_collate = _IdCollate(
            innermost.collate_fn, innermost.batch_sampler is not None, key, index_log
        )
        innermost.collate_fn = id_collate
        if index_log is not None:
            stand_in(parts, index_log)
        parts.reread_settings()
    return _read


def stand_in(parts: LoaderParts, proxy: "DatasetProxy") -> None:
    """Have the loader read `proxy`, which relies on the order of the reads."""
    loader = parts.innermost
    vars(loader)["dataset"] = proxy  # torch forbids assigning it
    if parts.is_ours and loader.concurrency is not None:
        loader.concurrency = None  # The batches are the same without it.


def real_dataset(dataset: Any) -> Any:
    while issubclass(type(dataset), DatasetProxy):
        dataset = dataset._real
    return dataset


def real_collate(collate: Any) -> Any:
    return collate._collate if isinstance(collate, _IdCollate) else collate


def as_id(value: Any) -> RowId:
    """An id as an int or a short text, the same in every process."""
    value = plain_index(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) is int and abs(value) < 10**40:
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=_stable_text)
    if len(json.dumps(text)) <= _ID:
        return text
    start = "".join(c if c.isascii() and c.isprintable() and c not in '"\\' else "?" for c in text)
    return f"{start[: _ID - 3 - 2 * _DIGEST]}#{digest(text).hex()}"


def digest(value: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=_DIGEST)
    _feed(hasher, value, _DEPTH)
    return hasher.digest()


class DatasetProxy:
    """Passes for a map-style dataset. `own` is what a subclass keeps of the reads."""

    __slots__ = ("_own", "_real")

    def __init__(self, dataset: Any, own: Any) -> None:
        object.__setattr__(self, "_real", dataset)
        object.__setattr__(self, "_own", own)

    def __getitems__(self, indices: list[Any]) -> Any:
        return read_samples(self._real, indices)

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _proxy, (type(self), self._real, self._own)


def _proxy(kind: type[DatasetProxy], dataset: Any, own: Any) -> DatasetProxy:
    return kind(dataset, own)


class _IndexLog(DatasetProxy):
    """Notes the indices that it is asked for."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        sample = awaited(self._real[index])
        self._own.append(index)
        return sample

    def __getitems__(self, indices: list[Any]) -> Any:
        samples = super().__getitems__(indices)
        self._own.extend(indices)
        return samples


class _IdCollate:
    """Stands in for `collate_fn`, and still calls it."""

    def __init__(
        self,
        collate: KeyFunction,
        batching: bool,
        key: KeyFunction | None,
        index_log: _IndexLog | None,
    ) -> None:
        self._collate, self._batching, self._key, self._index_log = (
            collate,
            batching,
            key,
            index_log,
        )

    def __call__(self, samples: Any) -> torch.Tensor:
        if self._index_log is not None:
            rows, batch = self._indices(self._index_log._own, samples), self._collate(samples)
        else:
            assert self._key is not None
            rows, batch = keys_of(samples, self._key, self._collate, self._batching)
        values = digest(batch)
        lines = [values + json.dumps(row).encode().ljust(_ID) for row in rows]
        array = np.frombuffer(b"".join(lines), dtype=np.uint8).reshape(-1, _DIGEST + _ID)
        return torch.from_numpy(array.copy())

    def _indices(self, seen: list[Any], samples: Any) -> list[RowId]:
        indices = seen.copy()
        seen.clear()
        if not self._batching:
            return _several(indices[-1])
        if isinstance(samples, list) and samples:  # Earlier ones are from a read that failed.
            indices = indices[-len(samples) :]
        return [as_id(index) for index in indices]


def keys_of(
    samples: Any, key: KeyFunction, collate: KeyFunction, batching: bool
) -> tuple[list[RowId], Any]:
    """The samples' ids, and their batch. A key that cannot take a sample is given the batch."""
    try:
        rows = [as_id(key(sample)) for sample in samples] if batching else _several(key(samples))
    except Exception as error:
        batch = collate(samples)
        try:
            rows = _several(key(batch))
        except Exception:
            raise error from None
        if batching and len(rows) != len(samples):
            raise
        return rows, batch
    return rows, collate(samples)


def _several(ids: Any) -> list[RowId]:
    """Each id in a collection, or else the single id, which may be a tuple."""
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | bytes | tuple | Mapping) or not isinstance(ids, Iterable):
        return [as_id(ids)]
    return [as_id(one) for one in ids]


def _read(id_tensor: Any) -> RecordedBatch:
    is_bytes = isinstance(id_tensor, torch.Tensor) and id_tensor.dtype == torch.uint8
    if not is_bytes or id_tensor.shape[1:] != (_DIGEST + _ID,):
        raise ValueError(
            "This loader changes its batches after collate_fn, so their rows cannot be followed. "
            + _NEEDS_KEY
        )
    lines = [line.tobytes() for line in id_tensor.cpu().numpy()]
    return RecordedBatch(
        [json.loads(line[_DIGEST:]) for line in lines], b"".join(lines[:1])[:_DIGEST]
    )


def _stable_text(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return digest(value).hex() if " at 0x" in str(value) else str(value)


def _feed(hasher: Any, value: Any, depth: int) -> None:
    hasher.update(f"<{type(value).__name__}>".encode())
    if not depth:
        return
    parts: Sequence[Any] = ()
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            parts = value.unbind()
        else:
            dense = value.detach().cpu().to_dense().resolve_conj().contiguous()
            hasher.update(dense.flatten().view(torch.uint8).numpy())
            parts = tuple(value.shape)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        parts = value.ravel().tolist()
    elif isinstance(value, bytes | bytearray):
        hasher.update(value)
    elif value is None or isinstance(value, str | int | float | complex):
        hasher.update(repr(value).encode(errors="backslashreplace"))
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(map(digest, value))
    elif callable(getattr(value, "tobytes", None)):  # arrays and images
        hasher.update(value.tobytes())
    elif not callable(value):
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts = [*getattr(value, "__dict__", {}).items(), *slots]
    for part in parts:
        _feed(hasher, part, depth - 1)


def id_of_row(dataset: Any, index: int, id_scheme: IdScheme) -> RowId:
    innermost, index = _under_subsets(dataset, index)
    return index if id_scheme == "subset" else _content(innermost, index)


def choose_id_scheme(dataset: Any) -> IdScheme:
    """Collective: indices will do unless the dataset itself differs by rank."""
    innermost, _ = _under_subsets(dataset, None)
    size, picks = length_of(innermost), []
    outer = dataset
    while isinstance(outer, Subset):
        picks.append(digest(np.asarray(outer.indices)))
        outer = outer.dataset
    probes: list[RowId] | None
    try:
        indices = sorted({(size or 0) * part // _PROBES for part in range(_PROBES)})
        probes, again = ([_content(innermost, index) for index in indices] for _ in range(2))
        probes = probes if probes == again else None
    except Exception:  # Its keys are not integers, or it is empty.
        probes = None
    sizes, all_picks, all_probes = zip(*of_all_ranks((size, picks, probes)), strict=True)
    if None in all_probes and len(set(sizes)) > 1:
        raise ValueError(
            f"The dataset differs by rank, and a row is not the same twice running. {_NEEDS_KEY}"
        )
    if len(set(sizes)) > 1 or (None not in all_probes and any(p != probes for p in all_probes)):
        return "content"
    return "subset" if any(other != picks for other in all_picks) else "index"


def _under_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, None if index is None else int(dataset.indices[index])
    return dataset, index


def _content(dataset: Any, index: int) -> RowId:
    seed_all(0)  # Augmentation must not make one row look like two.
    sample = read_sample(dataset, index)
    if isinstance(sample, int | str) or getattr(sample, "shape", None) == ():
        return as_id(sample)
    return f"#{digest(sample).hex()}"


def read_sample(dataset: Any, index: int) -> Any:
    try:
        return awaited(dataset[index])
    except NotImplementedError:
        return read_samples(dataset, [index])[0]


def read_samples(dataset: Any, indices: list[Any]) -> Any:
    read_many = getattr(dataset, "__getitems__", None)
    samples = awaited(read_many(indices)) if read_many else [dataset[index] for index in indices]
    return [awaited(sample) for sample in samples] if type(samples) is list else samples


def awaited(result: Any) -> Any:
    """What a read gives, which may be that of an `async def`."""
    return _event_loop(os.getpid()).run_until_complete(result) if iscoroutine(result) else result


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """A dataset's client session belongs to one."""
    return asyncio.new_event_loop()


def of_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
