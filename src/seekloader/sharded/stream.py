"""Streams that are read shard by shard, and so resume at once on any layout."""

import operator
import reprlib
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from itertools import count, islice
from typing import Any, Protocol

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from seekloader.errors import whole_number
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import derive_key
from seekloader.orders.mixture import Shares, as_shares
from seekloader.ranks.seed import DrawnSeed
from seekloader.samplers.columns import Column, read_weights
from seekloader.sharded.arrangement import (
    MAX_LANES,
    MAX_LANES_A_RANK,
    MAX_LANES_A_SHARD,
    Arrangement,
    default_lanes,
    lane_window,
)
from seekloader.sharded.interleaving import (
    GroupedOrder,
    Interleaving,
    PipelineShards,
    interleaving_dealer,
)
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.mixture import LaneMixture, SourceCounts, WeightCalls
from seekloader.sharded.shards import ShardList, is_sequence, row_of
from seekloader.sharded.slots import Appends, ShardOrder, ShardVisit
from seekloader.sharded.spill import HELD, HeldPart

_MAX_SHARDS, _MAX_UNCOUNTED_SHARDS = 2**24, 2**20

_dealer = lru_cache(maxsize=8)(LaneDealer)  # It takes time in the lanes to find a rank's own.


class ShardedStream(IterableDataset[Any]):
    """The samples of many shards, for `seekloader.DataLoader` to shuffle, split and resume.

    The shuffled shards are dealt to *lanes*, each of which reads one shard at a time, and a batch
    takes its samples from the lanes in turn. A state holds each lane's place, so that it resumes on
    any ranks and workers by reading only the open shards again.

    Args:
        shards: A sequence of anything that can be pickled, such as paths or row groups, in the
            same order on every rank. Or a Hugging Face `IterableDataset`, whose shards are taken
            as finely as it offers them.
        read: `read(shard)` yields any number of samples, the same ones each time. Or it returns a
            sequence, such as a `numpy.memmap` of rows, which is shuffled whole and is not read
            again at a resume. For a Hugging Face stream it is optional, and gets an iterator over
            the shard's rows.
        transform: Applied to each sample that this rank is about to get, with the global
            generators seeded. Decoding and augmentation belong here.
        shuffle: Whether to shuffle the shards each epoch, and the samples in each window.
        window: How many samples a process holds in order to shuffle them, 1,024 by default. Its
            lanes divide them. If you pass `lanes` too, each lane holds so many.
        lanes: How many shards are open at a time, on all ranks together. By default one for each
            worker of each rank, and at least 10 if it is shuffled and has that many shards. Where
            shards are fewer, lanes share them. A loaded state's number wins.
        endless: Whether each lane goes on into the next shuffle of the shards, for ever.

    Raises:
        TypeError: If `shards` has no fixed order, or `read` is missing.
        ValueError: If there are no shards or more than 2**24, or over 2**14 lanes for each.

    Example::

        >>> def read(shard):  # Open, filter, tokenise and pack here.
        ...     yield from range(100 * shard, 100 * shard + 30)
        >>> stream = seekloader.ShardedStream(range(16), read)
        >>> loader = seekloader.DataLoader(stream, batch_size=32)
        >>> sum(len(batch) for batch in loader)
        480
    """

    def __init__(
        self,
        shards: Any,
        read: Callable[[Any], Any] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = True,
        window: int | None = None,
        lanes: int | None = None,
        endless: bool = False,
    ) -> None:
        for name, function in (("read", read), ("transform", transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, but got {reprlib.repr(function)}.")
        window = None if window is None else whole_number("window", window, 1)
        self.lanes = None if lanes is None else whole_number("lanes", lanes, 1, MAX_LANES)
        self.endless = bool(endless)
        # Only a program that has imported `datasets` can hold one of its streams.
        if isinstance(shards, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            pipeline = import_module("seekloader.sharded.hugging_face").Pipeline(shards)
            found = pipeline.as_given(read, transform, bool(shuffle), window)
            self._become(from_pipeline(found, self.lanes, self.endless))
            return
        shards = _as_sequence(shards)
        if self.lanes is not None and self.lanes > MAX_LANES_A_SHARD * len(shards):
            raise ValueError(
                f"lanes={self.lanes} is too many for {len(shards)} shard(s): at most "
                f"{MAX_LANES_A_SHARD} lanes may share one, since each reads all of it. Leave lanes "
                "out, or pass more and smaller shards."
            )
        if read is None:
            raise TypeError("ShardedStream needs read, a function that yields a shard's samples.")
        self._sources: tuple[ShardList, ...] = (
            ShardList(shards, read, transform, bool(shuffle), window),
        )

    def _become(self, stream: "ShardedStream") -> None:
        """Only the stages of a Hugging Face stream tell whether it is a mixture."""
        if type(stream) is not ShardedStream:
            if type(self) is not ShardedStream:
                raise TypeError(
                    f"A Hugging Face stream that interleaves becomes a mixture, which a "
                    f"{type(self).__name__} cannot be. Pass it to ShardedStream itself."
                )
            self.__class__ = type(stream)
        vars(self).update(vars(stream))

    @property
    def transform(self) -> Any:
        """As given, for a `seed_fn` to reach. A mixture has its sources' in a tuple."""
        transforms = tuple(source.transform for source in self._sources)
        return transforms if isinstance(self, MixedStream) else transforms[0]

    @property
    def shuffle(self) -> bool:
        """Whether any of its sources is shuffled."""
        return any(source.shuffle for source in self._sources)

    @staticmethod
    def mix(streams: Iterable["ShardedStream"], weights: Column) -> "MixedStream":
        """An endless mixture, in which each stream is always within 2 samples of its share.

        Args:
            streams: The sources. Each is read over and over, whatever its `endless`.
            weights: One for each stream. They need not sum to 1. If they differ from those that a
                loaded state's run was built with, they are set at the restored place.

        Returns:
            A `ShardedStream` that also has `set_weights`, `weights` and `consumed`.

        Raises:
            TypeError: If one of `streams` is no `ShardedStream`, or is a mixture itself.
            ValueError: If the streams were given different `lanes`, or the weights do not fit.

        Example::

            >>> web = seekloader.ShardedStream(range(8), lambda shard: ["web"] * 100)
            >>> code = seekloader.ShardedStream(range(4), lambda shard: ["code"] * 100)
            >>> mixture = seekloader.ShardedStream.mix([web, code], [3, 1])
            >>> next(iter(seekloader.DataLoader(mixture, batch_size=8))).count("web")
            6
        """
        return MixedStream(streams, weights)

    def __iter__(self) -> Iterator[Any]:
        """All samples, with no regard to ranks: for a look, or for another loader.

        Each pass that shuffles draws its seed from torch's global generator.
        """
        yield from self._samples(0, DrawnSeed().own() if self.shuffle else 0)

    def _arrange(self, ranks: int, workers: int) -> Arrangement:
        """For a run that begins on this layout."""
        each = [self.lanes or self._default_lanes(one, ranks, workers) for one in self._sources]
        if max(each) > min(MAX_LANES_A_RANK * ranks, MAX_LANES):
            raise ValueError(
                f"{max(each)} lanes are too many for {ranks} rank(s): a stream may have at most "
                f"{MAX_LANES_A_RANK} for each rank, and {MAX_LANES} in all. Pass fewer as lanes=."
            )
        is_mixed, readers = isinstance(self, MixedStream), ranks * max(workers, 1)
        lanes = ranks if is_mixed and not self.lanes else each[0]
        pairs = zip(self._sources, each, strict=True)
        windows, passed = zip(*(self._windows(one, n, readers) for one, n in pairs), strict=True)
        widths = tuple(own // lanes for own in each)
        return Arrangement(lanes, widths, windows, passed, is_evened=is_mixed and lanes > 1)

    def _windows(self, source: ShardList, lanes: int, readers: int) -> tuple[int, int]:
        """Its entries of `Arrangement.windows` and `Arrangement.passed`."""
        if source.window and self.lanes:  # The order is then the same on any layout.
            return source.window, source.window
        window = lane_window(lanes, readers, source.window or source.held)
        return window, source.window or window

    def _default_lanes(self, source: ShardList, ranks: int, workers: int) -> int:
        return default_lanes(
            *(len(source.shards), ranks, workers),
            shuffle=source.shuffle,
            endless=self.endless,
            transforms=source.transform is not None,
        )

    def _order(
        self, source: int, seed: int, epoch: int, arrangement: Arrangement, appends: Appends = ()
    ) -> ShardOrder:
        shards, key = self._sources[source], self._sources[source].key(seed, epoch, source)
        size, lanes = len(shards.shards), arrangement.lanes_of(source)
        return ShardOrder(
            size, lanes, shards.shuffle, self.endless, key, appends, arrangement.has_parts
        )

    def _dealer(self, arrangement: Arrangement, layout: Layout, rank: int) -> LaneDealer:
        shards = len(self._sources[0].shards) if arrangement.pads_apart else 0
        return _dealer(arrangement.lanes, layout, rank, shards)

    def _params(self) -> dict[str, Any]:
        """What decides the order besides its shards and arguments, for a state to hold."""
        seeds = [source.seed for source in self._sources]
        return {"seeds": seeds} if any(seed is not None for seed in seeds) else {}

    def _samples(self, source: int, seed: int) -> Iterator[Any]:
        """Those of one source that fall to this one of torch's workers, from several shards."""
        info, shards = get_worker_info(), self._sources[source]
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        size, lanes = len(shards.shards), max(self._default_lanes(shards, 1, 0) // workers, 1)
        key, empty = shards.key(seed, 0, source), set[int]()
        order = ShardOrder(size, 1, shards.shuffle, self.endless, key)
        slots = iter(count() if self.endless else range(size))
        window, _ = self._windows(shards, lanes, 1)

        def lane() -> Iterator[Any]:
            for slot in slots:
                visit = order.visit(slot)
                # The workers have drawn different seeds, so those have no say in who reads a shard.
                if (visit.shard + slot // size) % workers != worker:
                    continue
                empty.add(visit.shard)
                for sample in _shuffled(shards, visit, window, spills=lanes > 1):
                    empty.clear()
                    yield sample if shards.transform is None else shards.transform(sample)
                if self.endless and len(empty) == size:
                    raise shards.all_empty()

        in_turn = deque(lane() for _ in range(lanes))
        while in_turn:
            for sample in islice(samples := in_turn.popleft(), 1):
                in_turn.append(samples)
                yield sample


class MixtureReader(Protocol):
    """What a mixture asks of the loader that reads it."""

    def shares(self) -> Shares: ...

    def consumed(self) -> list[int]: ...


class MixedStream(ShardedStream):
    """What `ShardedStream.mix` returns."""

    def __init__(self, streams: Iterable[ShardedStream], weights: Column) -> None:
        if isinstance(streams, IterableDataset):
            raise TypeError("streams must be a list of ShardedStreams, but got a single stream.")
        streams = list(streams)
        for number, stream in enumerate(streams):
            is_mixture = isinstance(stream, MixedStream | InterleavedStream)
            if is_mixture or not isinstance(stream, ShardedStream):
                raise TypeError(
                    f"streams[{number}] is a {type(stream).__name__}. Pass a list of "
                    "ShardedStreams that are not mixtures themselves."
                )
        given = sorted({stream.lanes for stream in streams if stream.lanes is not None})
        if len(given) > 1:
            raise ValueError(f"A mixture has one number of lanes, but its streams have {given}.")
        self.lanes, self.endless = given[0] if given else None, True
        self._sources = tuple(stream._sources[0] for stream in streams)
        shares = self._read_shares(weights)
        self._calls = WeightCalls(built=shares, latest=shares)
        self._answered = 0  # how many of those calls a loader has acted on
        self._reader: weakref.ref[MixtureReader] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

    @property
    def weights(self) -> Shares:
        """The sources' shares of the next batch. They sum to 1."""
        reader = None if self._reader is None else self._reader()
        return self._calls.latest if reader is None else reader.shares()

    @property
    def consumed(self) -> list[int]:
        """Samples of each source that lie before the loader's cursor, over all ranks."""
        reader = None if self._reader is None else self._reader()
        return [0] * len(self._sources) if reader is None else reader.consumed()

    def set_weights(self, weights: Column) -> None:
        """Mix in these weights from the next batch on. Call it on all ranks, at the same step.

        Args:
            weights: One for each stream. They need not sum to 1.

        Raises:
            ValueError: If there are too many or too few, one is negative, or all are zero.

        Example::

            >>> web = seekloader.ShardedStream(range(8), lambda shard: ["web"] * 100)
            >>> code = seekloader.ShardedStream(range(4), lambda shard: ["code"] * 100)
            >>> mixture = seekloader.ShardedStream.mix([web, code], [1, 0])
            >>> batches = iter(seekloader.DataLoader(mixture, batch_size=2))
            >>> next(batches)
            ['web', 'web']
            >>> mixture.set_weights([0, 1])
            >>> next(batches)
            ['code', 'code']
        """
        calls = self._calls
        self._calls = calls._replace(latest=self._read_shares(weights), made=calls.made + 1)

    def __iter__(self) -> Iterator[Any]:
        mixture, seed = LaneMixture(self._calls.built), DrawnSeed().own()
        sources = [self._samples(source, seed) for source in range(len(self._sources))]
        one_lane = SourceCounts(1, False, range(1), np.zeros((len(sources), 1), np.int64))
        for turn in count():
            mixture = mixture.changed(seed, one_lane, turn, turn, self._calls.latest)
            _, (source,), _ = mixture.sources(seed, one_lane, turn, turn + 1)
            yield next(sources[source])

    def _read_shares(self, weights: Column) -> Shares:
        values = read_weights(weights).tolist()
        if len(values) != len(self._sources):
            raise ValueError(
                f"weights has {len(values)} entries, but there are {len(self._sources)} streams. "
                "Pass one weight for each stream."
            )
        return as_shares(values)


def _shuffled(source: ShardList, visit: ShardVisit, size: int, spills: bool) -> Iterator[Any]:
    """A shard's samples, in the order that a lane with windows of this size gives them."""
    samples, start = source.open(source.shards[visit.shard]), 0
    if type(samples) in HELD:
        held = HeldPart(samples, visit, range(len(samples)), size)
        del samples
        if spills:
            held.spill(lambda: None)
        yield from held
        return
    if is_sequence(samples):
        for start in range(0, total := len(samples), size):
            rows = visit.rows(range(start, min(start + size, total)), total)
            yield from (row_of(samples, row) for row in rows)
        return
    samples = iter(samples)
    while window := list(islice(samples, size)):
        yield from (window[row - start] for row in visit.window(start, len(window)))
        start += len(window)


class InterleavedStream(ShardedStream):
    """A mixture that ends: see `interleaving.py`. Its `parts` differ only in their shards."""

    def __init__(self, parts: Sequence[ShardedStream], interleaving: Interleaving) -> None:
        self._parts, self._interleaving = tuple(parts), interleaving
        self.lanes, self.endless = parts[0].lanes, False
        shards = tuple(shard for part in parts for shard in part._sources[0].shards)
        self._sources = (replace(parts[0]._sources[0], shards=shards),)

    def _params(self) -> dict[str, Any]:
        shares, stop, key = self._interleaving
        sizes = [len(part._sources[0].shards) for part in self._parts]
        mixed = {"probabilities": list(shares), "stopping_strategy": stop, "seed": key}
        return super()._params() | {"interleaving": mixed | {"shards": sizes}}

    def _arrange(self, ranks: int, workers: int) -> Arrangement:
        groups = tuple(part._arrange(ranks, workers).lanes for part in self._parts)
        window, passed = self._windows(self._sources[0], sum(groups), ranks * max(workers, 1))
        groups *= 2 if self._interleaving.stop == "all_exhausted" else 1
        return Arrangement(sum(groups), (1,), (window,), (passed,), groups=groups)

    def _order(
        self, source: int, seed: int, epoch: int, arrangement: Arrangement, appends: Appends = ()
    ) -> ShardOrder:
        shards, orders, firsts = self._sources[0], [], []
        sizes = [len(part._sources[0].shards) for part in self._parts]
        for group, lanes in enumerate(arrangement.groups):
            starts_over, number = divmod(group, len(sizes))
            key = shards.key(seed, epoch, group)
            orders.append(ShardOrder(sizes[number], lanes, shards.shuffle, bool(starts_over), key))
            firsts.append(sum(sizes[:number]))
        return GroupedOrder(orders, firsts)

    def _dealer(self, arrangement: Arrangement, layout: Layout, rank: int) -> LaneDealer:
        return interleaving_dealer(self._interleaving, arrangement.groups, layout, rank)

    def _samples(self, source: int, seed: int) -> Iterator[Any]:
        """Outside our loader, each of torch's workers mixes its own shards, as in `datasets`."""
        mix, end = self._interleaving, object()
        running = [part._samples(0, derive_key(seed, n)) for n, part in enumerate(self._parts)]
        heads = [next(samples, end) for samples in running]
        run_out = {number for number, head in enumerate(heads) if head is end}
        for position in count():
            due, gone = mix.due(position, 1), {n for n, head in enumerate(heads) if head is end}
            if due in gone and mix.stop == "first_exhausted":
                return
            number = mix.instead(position, gone) if due in gone else due
            if number is None or len(run_out) == len(heads):
                return
            yield heads[number]
            heads[number] = next(running[number], end)
            if heads[number] is end:
                run_out.add(number)
                if mix.stop == "all_exhausted":
                    running[number] = self._parts[number]._samples(0, derive_key(seed, position))
                    heads[number] = next(running[number], end)


def from_pipeline(
    found: PipelineShards, lanes: int | None = None, endless: bool = False
) -> ShardedStream:
    """The stream for a Hugging Face pipeline that has been taken apart."""
    parts = []
    for source in found.sources:
        parts.append(ShardedStream(source.shards, source.read, lanes=lanes, endless=endless))
        parts[-1]._sources = (source,)
    if found.interleaving is None:
        return parts[0]
    if endless:
        return MixedStream(parts, found.interleaving.shares)
    return InterleavedStream(parts, found.interleaving)


def _as_sequence(shards: Any) -> Sequence[Any]:
    if isinstance(shards, str | bytes | Mapping | Set | IterableDataset) or not isinstance(
        shards, Iterable
    ):
        raise TypeError(
            "shards must be a sequence with a fixed order, such as sorted(glob(...)), or one split "
            f"of a Hugging Face stream, but got {reprlib.repr(shards)}."
        )
    try:
        known = operator.length_hint(shards)
    except OverflowError:
        known = sys.maxsize
    most = _MAX_SHARDS if known else _MAX_UNCOUNTED_SHARDS
    # A copy, since shuffling or growing the list later would move the samples of a running epoch.
    as_is = isinstance(shards, range | tuple) or known > most
    copy: Sequence[Any] = shards if as_is else tuple(islice(shards, most + 1))  # type: ignore[assignment]
    if known > most or len(copy) > most:
        raise ValueError(
            f"There are too many shards: a list may have at most {_MAX_SHARDS}, and an iterator at "
            f"most {_MAX_UNCOUNTED_SHARDS}. Make each shard a group of files. For a stream that "
            "goes on for ever, pass the shards once, with endless=True."
        )
    if not copy:
        raise ValueError("shards is empty. If it comes from a pattern, no file matches that.")
    if isinstance(copy[0], Iterator):
        raise TypeError(
            f"A shard is read again in each epoch and at a resume, but a {type(copy[0]).__name__} "
            "can be read only once. Pass what it is made from, such as a path, and open it in read."
        )
    return copy
