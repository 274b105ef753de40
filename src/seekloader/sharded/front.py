"""How far the lanes have been taken, and where they end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import Indices
from seekloader.sharded.columns import Columns

MAX_LEGS = 16


class Leg(NamedTuple):
    """Steps of one layout, up to the total `stop`. A skip may have cut the last of them short."""

    batch_size: int
    world_size: int
    stop: int


class Route(NamedTuple):
    """The steps since a front was last even. With the lanes' lengths, they lead to it again."""

    since: int
    legs: tuple[Leg, ...] = ()

    def then(self, layout: Layout, stop: int) -> "Route | None":
        """None once it is too long to save."""
        leg, legs = Leg(layout.batch_size, layout.world_size, stop), self.legs
        if legs and legs[-1][:2] == leg[:2]:
            start = legs[-2].stop if legs[1:] else self.since
            if not (legs[-1].stop - start) % (leg.batch_size * leg.world_size):
                legs = legs[:-1]
        return Route(self.since, (*legs, leg)) if len(legs) < MAX_LEGS else None


class SomeCounts(NamedTuple):
    """What the states of only some ranks say of an uneven front."""

    digest: int
    taken: Mapping[int, int]


class Front(NamedTuple):
    """How many samples have been taken from each lane."""

    lanes: int
    total: int = 0
    uneven: bytes | None = None
    """The bytes of `counts`. None while they follow from `total`, as they do until a lane ends."""
    among: range | None = None
    """The lanes that `uneven` is of, if not all. The others are taken to be even."""
    columns: Columns | None = None
    """For a mixture that ends. Otherwise an even front has taken the turns below `total`."""
    is_wide: bool = False
    """Whether the run has so many lanes that no rank should read, ask about or save them all."""
    route: Route | None = None
    """Of a wide run's uneven front, if it is on record."""
    partial: SomeCounts | None = None
    """In place of `uneven`, from a load until the next pass. It can tell only those lanes."""

    @property
    def is_even(self) -> bool:
        return self.uneven is None and self.partial is None

    @property
    def digest(self) -> int:
        if self.partial is not None:
            return self.partial.digest
        return crc32(self.counts().astype("<i8", copy=False).data)

    def is_at(self, other: "Front") -> bool:
        return (self.total, self.uneven, self.partial) == (other.total, other.uneven, other.partial)

    def taken(self, lane: int) -> int:
        if self.uneven is not None:
            if self.among is None:
                return memoryview(self.uneven).cast("q")[lane]
            if lane in self.among:
                return memoryview(self.uneven).cast("q")[lane // self.among.step]
        elif self.partial is not None:
            return self.partial.taken[lane]
        elif self.columns is not None:
            return self.columns.taken(self.total, lane)
        return (self.total - lane - 1) // self.lanes + 1

    def counts(self, among: range | None = None) -> Indices:
        """`taken` for many lanes, by default for all. It is not to be written to."""
        assert self.partial is None
        among = among or range(self.lanes)
        if self.uneven is not None:
            counts = np.frombuffer(self.uneven, np.int64)
            if self.among is None:
                return counts[among.start :: among.step]
            if self.among != among:
                counts, own = self.at(self.total).counts(), counts
                counts[self.among.start :: self.among.step] = own
                return counts[among.start :: among.step]
            return counts
        if self.columns is not None:
            return self.columns.counts(self.total, np.arange(among.start, self.lanes, among.step))
        each, more = divmod(self.total, self.lanes)
        return each + (np.arange(among.start, self.lanes, among.step) < more)

    def turn_of(self, lane: int, index: int, horizon: int) -> int:
        """The total at which an even front takes that sample. It may stop at `horizon`."""
        if self.columns is None:
            return index * self.lanes + lane
        return self.columns.turn_of(lane, index, self.total, horizon)

    def at(self, total: int) -> "Front":
        """The same run's even front."""
        return Front(self.lanes, total, None, None, self.columns, self.is_wide)

    def with_counts(self, counts: Sequence[int] | Indices) -> "Front":
        """The same run's front that has taken so many."""
        array = np.asarray(counts, np.int64)
        even, uneven = self.at(int(array.sum())), array.tobytes()
        may_be_even = self.columns is None and 0 <= array[0] - array[-1] <= 1
        if not even.total or (may_be_even and uneven == even.counts().tobytes()):
            return even
        return even._replace(uneven=uneven)

    def after(self, gains: Indices, layout: Layout) -> "Front":
        """Once one step or skip has taken `gains` more from each lane."""
        after = self.with_counts(self.counts() + gains)
        route = Route(self.total) if self.is_even and self.is_wide else self.route
        if route is None or after.is_even:
            return after
        return after._replace(route=route.then(layout, after.total))

    def completed(self, taken: Mapping[int, int]) -> "Front":
        """A partial front, which is whole if `taken` has the very counts that it was saved with."""
        assert self.partial is not None
        if len(taken) == self.lanes:
            whole = self.with_counts([taken[lane] for lane in range(self.lanes)])
            if (whole.total, whole.digest) == (self.total, self.digest):
                return whole._replace(route=self.route)
        return self


class LaneEnds(dict[int, int]):
    """The lengths of the lanes that are known to end. They are entered with `add`."""

    def __init__(self, lanes: int) -> None:
        self.limits = np.full(lanes, MAX_COUNT)
        """By lane, for all of them."""
        self.first_gap = MAX_COUNT
        """The lowest turn that is known to have no sample."""

    def lack(self, front: Front) -> bool:
        """Whether a lane is known to end before `front`."""
        return bool((front.counts() > self.limits).any())

    def add(self, lane: int, length: int) -> None:
        self[lane] = self.limits[lane] = length
        self.first_gap = min(self.first_gap, length * len(self.limits) + lane)
