"""One shuffle of some rows after another, while the rows may grow in number.

That is how a mixture goes through each source, and how an epoch takes in appended rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.keys import Indices, derive_key, permute, unpermute
from seekloader.orders.order import grouped
from seekloader.validate import expect, read_ints


class Cut(NamedTuple):
    """With the cursor at `position`, the data grew from `before` rows to `after`."""

    position: int
    before: int
    after: int


def mixed_back(positions: Indices, cuts: Sequence[Cut], key: int) -> Indices:
    """Where `positions` stood before the cuts, each of which shuffled all that lay ahead of it.

    An appended row counts as standing at its own index.
    """
    positions = positions.copy()
    for cut in reversed(cuts):
        ahead = np.flatnonzero((positions >= cut.position) & (positions < cut.after))
        if ahead.size:
            moved = permute(positions[ahead] - cut.position, *_size_and_key(cut, key))
            positions[ahead] = cut.position + moved
    return positions


def mixed_forth(positions: Indices, cuts: Sequence[Cut], key: int) -> Indices:
    """Undo `mixed_back`."""
    positions = positions.copy()
    for cut in cuts:
        ahead = np.flatnonzero((positions >= cut.position) & (positions < cut.after))
        if ahead.size:
            moved = unpermute(positions[ahead] - cut.position, *_size_and_key(cut, key))
            positions[ahead] = cut.position + moved
    return positions


def _size_and_key(cut: Cut, key: int) -> tuple[int, int]:
    return cut.after - cut.position, derive_key(key, *cut)


class _Stage(NamedTuple):
    """Shuffles of one size. The first of them may have begun smaller."""

    start: int
    """Samples that the source had given before."""
    first: int
    """The number of its first shuffle."""
    size: int
    cuts: tuple[Cut, ...] = ()


class ShuffleChain:
    """One source of a mixture.

    Each of `growths` is how many samples the source had given, and its size until then.
    """

    def __init__(self, source: int, size: int, growths: Sequence[tuple[int, int]] = ()) -> None:
        self._source = source
        sizes = [*(before for _, before in growths), size]
        self._stages = [_Stage(0, 0, sizes[0])]
        for (count, before), after in zip(growths, sizes[1:], strict=True):
            stage = self._stages[-1]
            shuffles, offset = divmod(count - stage.start, before)
            cuts: tuple[Cut, ...] = (Cut(offset, before, after),) if offset else ()
            if not shuffles:
                cuts = self._stages.pop().cuts + cuts
            self._stages.append(_Stage(count - offset, stage.first + shuffles, after, cuts))
        self._starts = [stage.start for stage in self._stages]

    def rows(self, seed: int, counts: Indices) -> Indices:
        """The rows that the source gives after having given `counts` samples."""
        rows = np.empty_like(counts)
        for stage, members in self._by_stage(counts):
            shuffles, offsets = np.divmod(counts[members] - stage.start, stage.size)
            for shuffle, own in grouped(shuffles):
                key, found = (
                    derive_key(seed, "source", self._source, stage.first + shuffle),
                    offsets[own],
                )
                if shuffle or not stage.cuts:
                    found = permute(found, stage.size, key)
                else:
                    found = mixed_back(found, stage.cuts, key)
                    old = found < stage.cuts[0].before
                    found[old] = permute(found[old], stage.cuts[0].before, key)
                rows[members[own]] = found
        return rows

    def count_shuffles(self, counts: range) -> int:
        return sum(len(shuffles) for _, shuffles in self._shuffles(counts))

    def counts_of(self, seed: int, rows: Indices, counts: range) -> Indices:
        """Undo `rows`: all of `counts` after which the source gives one of these."""
        found = [rows[:0]]
        for stage, shuffles in self._shuffles(counts):
            present = rows[rows < stage.size]
            for shuffle in shuffles:
                key, offsets = (
                    derive_key(seed, "source", self._source, stage.first + shuffle),
                    present,
                )
                if shuffle or not stage.cuts:
                    offsets = unpermute(present, stage.size, key)
                else:
                    offsets, old = present.copy(), present < stage.cuts[0].before
                    offsets[old] = unpermute(present[old], stage.cuts[0].before, key)
                    offsets = mixed_forth(offsets, stage.cuts, key)
                found.append(stage.start + shuffle * stage.size + offsets)
        joined = np.concatenate(found)
        return joined[(joined >= counts.start) & (joined < counts.stop)]

    def _by_stage(self, counts: Indices) -> Iterator[tuple[_Stage, Indices]]:
        if len(self._stages) == 1:
            yield self._stages[0], np.arange(len(counts))
            return
        for number, members in grouped(np.searchsorted(self._starts, counts, side="right") - 1):
            yield self._stages[number], members

    def _shuffles(self, counts: range) -> Iterator[tuple[_Stage, range]]:
        for stage, end in zip(self._stages, [*self._starts[1:], counts.stop], strict=True):
            first, stop = max(counts.start - stage.start, 0), min(end, counts.stop) - stage.start
            if first < stop:
                yield stage, range(first // stage.size, (stop - 1) // stage.size + 1)


class MixtureGrowth(NamedTuple):
    """How a mixture has grown."""

    sizes: tuple[tuple[int, int, int], ...] = ()
    """A source, how many samples it had given when it grew, and its size until then."""
    lengths: tuple[tuple[int, int], ...] = ()
    """An epoch, and the length of those before it."""

    def chains(self, sizes: Sequence[int]) -> list[ShuffleChain]:
        growths: list[list[tuple[int, int]]] = [[] for _ in sizes]
        for source, count, size in self.sizes:
            growths[source].append((count, size))
        return list(map(ShuffleChain, range(len(sizes)), sizes, growths))

    def turns_before(self, epoch: int, length: int) -> int:
        turns = start = 0
        for end, then in self.lengths:
            turns, start = turns + (min(end, epoch) - start) * then, min(end, epoch)
        return turns + (epoch - start) * length

    def grown(
        self, before: Sequence[int], after: Sequence[int], counts: Sequence[int]
    ) -> "MixtureGrowth":
        """After a move back, a source's growth may lie ahead. It is then part of this one."""
        sizes = list(self.sizes)
        for source, (size, count) in enumerate(zip(before, counts, strict=True)):
            if size != after[source]:
                ahead = [one for one in sizes if one[0] == source and one[1] >= count]
                sizes = [one for one in sizes if one not in ahead]
                sizes.append((source, count, ahead[0][2] if ahead else size))
        return self._replace(sizes=tuple(one for one in sizes if one[1]))

    def lengthened(self, before: int, after: int, epoch: int) -> "MixtureGrowth":
        """Epochs are `after` samples long from `epoch` on."""
        if before == after:
            return self
        then = next((length for end, length in self.lengths if epoch <= end), before)
        earlier = [one for one in self.lengths if one[0] < epoch]
        return self._replace(lengths=(*earlier, (epoch, then)) if epoch else ())


NO_GROWTH = MixtureGrowth()


def read_growth(saved: Any, sizes: Sequence[int], length: int) -> MixtureGrowth:
    """That of a mixture which now has sources of `sizes`, and epochs of `length`."""
    growths = [read_ints("a source's growth", one, length=3) for one in saved[0]]
    lengths = [read_ints("an earlier epoch's length", one, 1, length=2) for one in saved[1]]
    latest: dict[int, tuple[int, int]] = {}
    for source, count, size in growths:
        last_count, last_size = latest.get(source, (0, 0))
        grows = source < len(sizes) and count > last_count and last_size < size < sizes[source]
        expect(grows, f"source {source} has not grown as it says")
        latest[source] = count, size
    ends = [end for end, then in lengths if then < length]
    expect(len(lengths) == len(ends) and ends == sorted(set(ends)), "its epochs have not grown")
    return MixtureGrowth(
        tuple((source, count, size) for source, count, size in growths),
        tuple((end, then) for end, then in lengths),
    )
