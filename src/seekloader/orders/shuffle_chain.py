"""The sources of a mixture: a shuffled lap after another, over rows that may grow in number."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import whole_number
from seekloader.orders.edits import Cut, mixed_back, mixed_forth
from seekloader.orders.keys import Indices, derive_key, permute, unpermute
from seekloader.orders.order import grouped


class _Era(NamedTuple):
    """Laps of one size. The first of them may have begun smaller."""

    start: int
    """Samples that the source had given before."""
    lap: int
    size: int
    cuts: tuple[Cut, ...] = ()


class Laps:
    """Each of `growths` is how many samples the source had given, and its size until then."""

    def __init__(self, source: int, size: int, growths: Sequence[tuple[int, int]] = ()) -> None:
        self._source = source
        sizes = [*(before for _, before in growths), size]
        self._eras = [_Era(0, 0, sizes[0])]
        for (count, before), after in zip(growths, sizes[1:], strict=True):
            era = self._eras[-1]
            laps, offset = divmod(count - era.start, before)
            cuts: tuple[Cut, ...] = (Cut(offset, before, after),) if offset else ()
            if not laps:
                cuts = self._eras.pop().cuts + cuts
            self._eras.append(_Era(count - offset, era.lap + laps, after, cuts))
        self._starts = [era.start for era in self._eras]

    def rows(self, seed: int, counts: Indices) -> Indices:
        """The rows that the source gives after having given `counts` samples."""
        rows = np.empty_like(counts)
        for era, members in self._by_era(counts):
            laps, offsets = np.divmod(counts[members] - era.start, era.size)
            for lap, own in grouped(laps):
                key, found = derive_key(seed, "source", self._source, era.lap + lap), offsets[own]
                if lap or not era.cuts:
                    found = permute(found, era.size, key)
                else:
                    found = mixed_back(found, era.cuts, key)
                    old = found < era.cuts[0].before
                    found[old] = permute(found[old], era.cuts[0].before, key)
                rows[members[own]] = found
        return rows

    def count_laps(self, counts: range) -> int:
        return sum(len(laps) for _, laps in self._laps(counts))

    def counts_of(self, seed: int, rows: Indices, counts: range) -> Indices:
        """Undo `rows`: all of `counts` after which the source gives one of these."""
        found = [rows[:0]]
        for era, laps in self._laps(counts):
            present = rows[rows < era.size]
            for lap in laps:
                key, offsets = derive_key(seed, "source", self._source, era.lap + lap), present
                if lap or not era.cuts:
                    offsets = unpermute(present, era.size, key)
                else:
                    offsets, old = present.copy(), present < era.cuts[0].before
                    offsets[old] = unpermute(present[old], era.cuts[0].before, key)
                    offsets = mixed_forth(offsets, era.cuts, key)
                found.append(era.start + lap * era.size + offsets)
        joined = np.concatenate(found)
        return joined[(joined >= counts.start) & (joined < counts.stop)]

    def _by_era(self, counts: Indices) -> Iterator[tuple[_Era, Indices]]:
        if len(self._eras) == 1:
            yield self._eras[0], np.arange(len(counts))
            return
        for number, members in grouped(np.searchsorted(self._starts, counts, side="right") - 1):
            yield self._eras[number], members

    def _laps(self, counts: range) -> Iterator[tuple[_Era, range]]:
        for era, end in zip(self._eras, [*self._starts[1:], counts.stop], strict=True):
            first, stop = max(counts.start - era.start, 0), min(end, counts.stop) - era.start
            if first < stop:
                yield era, range(first // era.size, (stop - 1) // era.size + 1)


class Past(NamedTuple):
    """How a mixture has grown."""

    sizes: tuple[tuple[int, int, int], ...] = ()
    """A source, how many samples it had given when it grew, and its size until then."""
    lengths: tuple[tuple[int, int], ...] = ()
    """An epoch, and the length of those before it."""

    def laps(self, sizes: Sequence[int]) -> list[Laps]:
        growths: list[list[tuple[int, int]]] = [[] for _ in sizes]
        for source, count, size in self.sizes:
            growths[source].append((count, size))
        return list(map(Laps, range(len(sizes)), sizes, growths))

    def turns_before(self, epoch: int, length: int) -> int:
        turns = start = 0
        for end, then in self.lengths:
            turns, start = turns + (min(end, epoch) - start) * then, min(end, epoch)
        return turns + (epoch - start) * length

    def grown(self, before: Sequence[int], after: Sequence[int], counts: Sequence[int]) -> "Past":
        """After a move back, a source's growth may lie ahead. It is then part of this one."""
        sizes = list(self.sizes)
        for source, (size, count) in enumerate(zip(before, counts, strict=True)):
            if size != after[source]:
                ahead = [one for one in sizes if one[0] == source and one[1] >= count]
                sizes = [one for one in sizes if one not in ahead]
                sizes.append((source, count, ahead[0][2] if ahead else size))
        return self._replace(sizes=tuple(one for one in sizes if one[1]))

    def lengthened(self, before: int, after: int, epoch: int) -> "Past":
        """Epochs are `after` samples long from `epoch` on."""
        if before == after:
            return self
        then = next((length for end, length in self.lengths if epoch <= end), before)
        earlier = [one for one in self.lengths if one[0] < epoch]
        return self._replace(lengths=(*earlier, (epoch, then)) if epoch else ())


NO_PAST = Past()


def read_past(saved: Any, sizes: Sequence[int], length: int) -> Past:
    """Raises TypeError or ValueError if `saved` is not the past of such a mixture."""
    growths, lengths = (
        tuple(tuple(whole_number("", n, 0) for n in one) for one in part) for part in saved
    )
    latest: dict[int, tuple[int, int]] = {}
    for source, count, size in growths:
        then = latest.get(source, (0, 0))
        if source >= len(sizes) or count <= then[0] or not then[1] < size < sizes[source]:
            raise ValueError
        latest[source] = count, size
    ends = [end for end, then in lengths if end and 0 < then < length]
    if len(set(ends)) != len(lengths) or ends != sorted(ends):
        raise ValueError
    return Past(growths, lengths)  # type: ignore[arg-type]
