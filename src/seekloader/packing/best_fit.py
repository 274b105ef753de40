"""Which documents share a pack: best fit, longest first.

A saved position names packs by their numbers, so the plan is part of the state format. It rests on
integers and stable sorts alone.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple
from zlib import crc32

import numpy as np

from seekloader.orders.keys import Indices

MAX_PIECES = 2**31 - 1


class Piece(NamedTuple):
    """The tokens `start` to `stop` of a document."""

    document: int
    start: int
    stop: int


class PackPlan:
    """Packs of `length` tokens for documents of `lengths`.

    A longer document is cut into pieces that fill a pack each, and a rest. The pieces of a pack
    are in the documents' order, and the packs in the order of their first pieces.
    """

    def __init__(self, lengths: Indices, length: int) -> None:
        self.lengths, self.length = lengths, length
        counts = -(-lengths // length)
        if counts.sum(dtype=np.float64) > MAX_PIECES:
            raise ValueError(
                f"These documents make more than {MAX_PIECES:,} pieces of up to {length} tokens. "
                "Split them over several PackedDatasets."
            )
        self._piece_ends = np.cumsum(counts).astype(np.int32)
        packs = _best_fit(self._piece_sizes(), length)
        self._pieces = np.argsort(packs, kind="stable").astype(np.int32)
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(packs))])
        self._in_order = np.argsort(self._pieces[self._edges[:-1]])

    def digest(self) -> int:
        """Of all that decides the plan."""
        return crc32(self.lengths.astype("<i8").tobytes(), self.length)

    def costs(self) -> Indices:
        """Each pack's sum of squared lengths, of its pieces and of its padding."""
        sizes, firsts = self._piece_sizes()[self._pieces].astype(np.int64), self._edges[:-1]
        padding = self.length - np.add.reduceat(sizes, firsts)
        costs: Indices = np.add.reduceat(sizes**2, firsts) + padding**2
        return costs[self._in_order]

    def _piece_sizes(self) -> Indices:
        count, filled = int(self._piece_ends.max(initial=0)), self.lengths > 0
        sizes = np.full(count, self.length, np.min_scalar_type(self.length))
        sizes[self._piece_ends[filled] - 1] = (self.lengths[filled] - 1) % self.length + 1
        return sizes

    def __len__(self) -> int:
        return len(self._in_order)

    def __getitem__(self, index: int) -> list[Piece]:
        pack = self._in_order[index]
        pieces = self._pieces[self._edges[pack] : self._edges[pack + 1]]
        documents = np.searchsorted(self._piece_ends, pieces, side="right")
        firsts = np.where(documents > 0, self._piece_ends[documents - 1], 0)
        starts = (pieces - firsts).astype(np.int64) * self.length
        stops = np.minimum(starts + self.length, self.lengths[documents])
        return list(map(Piece, documents.tolist(), starts.tolist(), stops.tolist()))


def _best_fit(sizes: Indices, length: int) -> Indices:
    """Each piece's pack, if each goes into the fullest pack that has room, longest first."""
    rising, counts = np.unique(sizes, return_counts=True)
    runs = _fill(zip(rising[::-1].tolist(), counts[::-1].tolist(), strict=True), length)
    first, many, each = np.fromiter(chain.from_iterable(runs), np.int32).reshape(-1, 3).T
    filled = np.repeat(first - (np.cumsum(many) - many), many) + np.arange(many.sum())
    packs = np.empty(len(sizes), np.int32)
    packs[np.argsort(length - sizes, kind="stable")] = np.repeat(filled, np.repeat(each, many))
    return packs  # type: ignore[return-value]


def _fill(sizes: Iterator[tuple[int, int]], length: int) -> Iterator[tuple[int, int, int]]:
    """For (size, count) in falling order: (first pack, how many packs, pieces put into each).

    Packs with equal room are filled together, so the time goes by the distinct sizes.
    """
    rooms = [length]  # every amount of room that some pack has, rising
    packs = {length: [range(MAX_PIECES)]}

    def put_back(run: range, room: int) -> None:
        if run and room:
            if room not in packs:
                insort(rooms, room)
            packs.setdefault(room, []).append(run)

    for size, left in sizes:
        while left:
            place = bisect_left(rooms, size)
            room = rooms[place]
            run = packs[room].pop()
            if not packs[room]:
                del packs[room], rooms[place]
            each = min(room // size, left)
            many = min(len(run), left // each)
            yield run.start, many, each
            put_back(run[many:], room)
            put_back(run[:many], room - each * size)
            left -= many * each
