"""Lanes: which shards each reads, which samples make the next step, and which rank gets which.

A *lap* is one shuffled pass over all shards. Laps lie end to end in numbered *slots*, and lane `n`
reads every slot that leaves the remainder `n`. A stream that ends has one lap in each epoch. Where
shards are too few to go round, a slot holds a *part* of one.

Sample `index` of lane `lane` has the *turn* `index * lanes + lane`, and a step takes the lowest
turns that have not been taken. So, until a lane ends, a step is a range of turns, whatever the
number of ranks.

Ranks and lanes fall into as many *partitions* as their greatest common divisor. A partition's ranks
read only its lanes. If the ranks divide the lanes, each rank is a partition by itself.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import Indices, derive_key, permute

MAX_LANES = 2**20
MAX_LANES_A_SHARD, MAX_LANES_A_RANK = 2**14, 2**12
_MIXED = 10  # shards that a step draws on by default
_HELD, _LEAST_WINDOW = 1024, 8  # samples in the default windows of one process, and in each
_NEARLY_ALL = 20  # An endless stream may begin to repeat with one in so many shards left.
_SHARDS_A_RANK, _SHARDS_A_LANE = 32, 4
_LONG_PADDING = 16  # steps


class Arrangement(NamedTuple):
    """How a run reads its sources. It is fixed with the run's first batch."""

    lanes: int
    widths: tuple[int, ...]
    """How many lanes each source has for each of `lanes`, which takes from them in turn.

    It lets each source of a mixture have as many lanes as it would have alone. Chance decides which
    of `lanes` gives a source's next sample, so the fewer they are, the later one of them repeats.
    """
    windows: tuple[int, ...]
    has_parts: bool = True
    """If not, lanes never share a shard, and sequences are read like any iterable."""
    pads_apart: bool = False
    """See `LaneDealer`."""
    groups: tuple[int, ...] = ()
    """In a mixture that ends, the lanes of each group. See `interleaving.py`."""

    def lanes_of(self, source: int) -> int:
        return self.lanes * self.widths[source]

    def within(self, lanes: Iterable[int]) -> list[tuple[int, int]]:
        """Each source with each of its own lanes that `lanes` take from."""
        return sorted(
            (source, lane + n * self.lanes)
            for lane in lanes
            for source, width in enumerate(self.widths)
            for n in range(width)
        )


def default_lanes(
    shards: int, ranks: int, workers: int, *, shuffle: bool, endless: bool, transforms: bool
) -> int:
    """A multiple of the ranks that mixes enough shards, and has few of them read twice."""
    readers = ranks * max(workers, 1)
    if shards <= readers:
        # Unless the lanes are a multiple of the shards, some read two. A transform repays that.
        return readers if transforms else readers - readers % math.lcm(shards, ranks) or readers
    if readers >= _MIXED or not shuffle:
        return readers
    if shards < 2 * _MIXED:
        fewer = shards - shards % ranks
        return fewer if fewer >= _MIXED else shards + -shards % ranks

    def left_over(lanes: int) -> int:
        """The shards of a lap's last round, if they are cut or make an epoch end poorly mixed."""
        left = shards % lanes
        matters = left * _NEARLY_ALL > shards if endless else left < _MIXED and left * 100 > shards
        return left if matters else 0

    return min(range(_MIXED + -_MIXED % readers, 2 * _MIXED + 1, readers), key=left_over)


def default_window(lanes: int, readers: int, held: int | None = None) -> int:
    """One that shrinks as a process's lanes grow, so that its memory does not."""
    return max((held or _HELD) // -(-lanes // readers), _LEAST_WINDOW)


class Part(NamedTuple):
    """One lane's part of a shard: from `start` to `stop` of its `period` equal shares."""

    start: int
    stop: int
    period: int
    stride: int
    """The shares that a lane has in all. To step by it gives each lane evenly spaced rows."""

    def among(self, rows: Indices) -> Indices:
        shares = rows % self.period * self.stride % self.period
        own: Indices = rows[(self.start <= shares) & (shares < self.stop)]
        return own

    def within(self, size: int) -> range:
        """For a shard whose size is known. Without shuffling, lanes in turn keep its order."""
        if self.stride == 1:
            return range(self.start, size, self.period)
        return range(size * self.start // self.period, size * self.stop // self.period)


class ShardVisit(NamedTuple):
    """One reading of one shard."""

    shard: int
    key: int
    """Decides all that is random about it, and is the same for all its parts."""
    shuffle: bool
    part: Part | None
    in_first_lap: bool

    def window(self, start: int, size: int) -> list[int]:
        """This lane's rows among the `size` from `start` on, in the order to give them."""
        rows = np.arange(size)
        if self.shuffle and size > 1:
            rows = permute(rows, size, derive_key(self.key, start))
        rows += start
        order: list[int] = (rows if self.part is None else self.part.among(rows)).tolist()
        return order

    def rows(self, places: range, size: int) -> list[int]:
        """The rows at some places of a sequence of `size`, which is shuffled whole."""
        rows: Indices = np.arange(places.start, places.stop, places.step)
        order: list[int] = (permute(rows, size, self.key) if self.shuffle else rows).tolist()
        return order


Appends = tuple[tuple[int, int], ...]
"""For each time that shards were appended: the first slot with them, and how many came before."""


class _Lap(NamedTuple):
    """How the shards of a lap lie in its slots.

    After the `whole` ones, the rest lie in a line that is cut into one equal stretch for each lane.
    A stretch takes up to three slots. Neighbouring lanes are in different shards.
    """

    shards: int
    whole: int
    slots: int

    @classmethod
    def of(cls, shards: int, lanes: int, endless: bool, has_parts: bool) -> "_Lap":
        # In an endless stream, lanes without one of the last shards would begin to repeat.
        leaves_many = endless and shards % lanes * _NEARLY_ALL > shards
        if not (has_parts and (shards < lanes or leaves_many)):
            return cls(shards, shards, shards)
        whole = max(shards // lanes - 1, 0) * lanes
        return cls(shards, whole, whole + lanes * (2 + (shards > lanes)))

    def at(self, slot: int, lanes: int) -> tuple[int, Part | None] | None:
        """The place in the lap's shuffle that a slot holds, and which part. None if vacant."""
        if slot < self.whole:
            return slot, None
        if slot >= self.slots:
            return None
        common = math.gcd(self.shards - self.whole, lanes)
        period, stride = lanes // common, (self.shards - self.whole) // common
        piece, stretch = divmod(slot - self.whole, lanes)
        if self.shards < lanes:  # A step may take from only a few lanes, which are neighbours.
            number, shard = divmod(stretch, self.shards)
            if number == lanes // self.shards:  # Only some shards begin one stretch more.
                shard = shard * self.shards // (lanes % self.shards)
            stretch = -(-shard * lanes // self.shards) + number
        shard = stretch * stride // period + piece
        first = stretch * stride - shard * period
        start, stop = max(first, 0), min(first + stride, period)
        part = None if stop - start == period else Part(start, stop, period, stride)
        return (self.whole + shard, part) if start < stop else None


class ShardOrder:
    """The slots of one source. `key` stands for the seed, the epoch and the source."""

    def __init__(
        self,
        shards: int,
        lanes: int,
        shuffle: bool,
        endless: bool,
        key: int,
        appends: Appends = (),
        has_parts: bool = True,
    ) -> None:
        self.lanes, self.endless, self._key, self._shuffle = lanes, endless, key, shuffle
        self._starts = [0, *(slot for slot, _ in appends)]
        sizes = [*(size for _, size in appends), shards]
        self._laps = [_Lap.of(size, lanes, endless, has_parts) for size in sizes]
        self.is_cut = any(lap.whole < lap.shards for lap in self._laps)
        """Whether lanes share any shard."""
        # Vacant slots after each lap move the lanes on. Without them, and without shuffling, a
        # lane would keep the same shards for ever, and short lanes would repeat theirs more often.
        self._spans = [
            next(n for n in count(lap.slots) if math.gcd(n, lanes) == 1) for lap in self._laps
        ]

    def next_slot(self, slot: int) -> int | None:
        """The first slot of a lane, from `slot` on, that holds a shard. None if it has no more."""
        while self.endless or slot < self._laps[0].slots:
            start = self.lap(slot).start
            if self._laps[self._era(slot)].at(slot - start, self.lanes) is not None:
                return slot
            slot += self.lanes
        return None

    def lap(self, slot: int) -> range:
        """The slots of the lap that `slot` is in, vacant ones included."""
        era = self._era(slot)
        start = slot - (slot - self._starts[era]) % self._spans[era]
        return range(start, start + self._spans[era])

    def visit(self, slot: int) -> ShardVisit:
        start, lap = self.lap(slot).start, self._laps[self._era(slot)]
        found = lap.at(slot - start, self.lanes)
        assert found is not None
        shard, part = found
        if self._shuffle:
            key = derive_key(self._key, start, "shards")
            shard = int(permute(np.array([shard]), lap.shards, key)[0])
        key = derive_key(self._key, start, shard)
        return ShardVisit(shard, key, self._shuffle, part, in_first_lap=not start)

    def _era(self, slot: int) -> int:
        """How many times shards had been appended by then."""
        return bisect_right(self._starts, slot) - 1


class Front(NamedTuple):
    """How many samples have been taken from each lane."""

    lanes: int
    total: int = 0
    uneven: bytes | None = None
    """The bytes of `counts`. None while the turns taken are exactly those below `total`."""

    def taken(self, lane: int) -> int:
        if self.uneven is not None:
            return memoryview(self.uneven).cast("q")[lane]
        return (self.total - lane - 1) // self.lanes + 1

    def counts(self, among: range | None = None) -> Indices:
        """`taken` for many lanes, by default for all. It is not to be written to."""
        among = among or range(self.lanes)
        if self.uneven is not None:
            return np.frombuffer(self.uneven, np.int64)[among.start :: among.step]
        each, more = divmod(self.total, self.lanes)
        return each + (np.arange(among.start, self.lanes, among.step) < more)

    def after(self, turns: Sequence[int]) -> "Front":
        lanes = np.array([turn % self.lanes for turn in turns], np.int64)
        return Front.of(self.counts() + np.bincount(lanes, minlength=self.lanes))

    @classmethod
    def of(cls, counts: Sequence[int] | Indices) -> "Front":
        array = np.asarray(counts, np.int64)
        even, uneven = cls(len(array), int(array.sum())), array.tobytes()
        return even if uneven == even.counts().tobytes() else even._replace(uneven=uneven)


class LaneEnds(dict[int, int]):
    """The lengths of the lanes that are known to end. They are entered with `add`."""

    def __init__(self, lanes: int) -> None:
        self.limits = np.full(lanes, MAX_COUNT)
        """By lane, for all of them."""
        self.first_gap = MAX_COUNT
        """The lowest turn that is known to have no sample."""

    def add(self, lane: int, length: int) -> None:
        self[lane] = self.limits[lane] = length
        self.first_gap = min(self.first_gap, length * len(self.limits) + lane)


class LaneStep(NamedTuple):
    """One step of all ranks, as one of them sees it."""

    after: Front
    turns: Sequence[int]
    """This rank's, rising."""
    size: int
    """The most that any rank gets."""


class LaneDealer:
    """Deals the lanes' samples to one rank.

    Once a partition has run short, all ranks share the lanes that are left, so that only the
    epoch's last step is padded. A run that `pads_apart`, over so many shards, pads a few steps
    first unless the shards are many.
    """

    keeps_even = True
    """Whether all lanes are equally far until one ends."""

    def __init__(self, lanes: int, layout: Layout, rank: int, pads_apart: int = 0) -> None:
        self.lanes, self.layout, self.rank = lanes, layout, rank
        self._partitions = math.gcd(lanes, layout.world_size)
        self._members = layout.world_size // self._partitions
        self.partition_lanes = range(rank % self._partitions, lanes, self._partitions)
        self.apart = layout.tail == "exact" and self._partitions > 1
        """Whether each partition ends by itself. It takes the others' lanes for endless."""
        self.counted_lanes = self.partition_lanes if self.apart else range(lanes)
        """The lanes of which this rank knows how many samples have been taken."""
        self.reporters = self._partitions * min(self._members, len(self.partition_lanes))
        """How many ranks are the `reporter` of some lane."""
        self.shares_lanes = self._members > 1
        self.drifts = layout.tail == "exact" and self.shares_lanes
        """Whether ranks share lanes, with no padding to keep them at the same step."""
        self._shares_tail = layout.drop_last or layout.tail == "pad"
        few = 0 < pads_apart < layout.world_size * max(_SHARDS_A_RANK, _SHARDS_A_LANE * lanes)
        self._patient = few and not layout.drop_last

    def step(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        """The step from `front` on, or None if the epoch has no more."""
        size, ranks = self.layout.batch_size, self.layout.world_size
        partitions, partition = self._partitions, self.rank % self._partitions
        stop = front.total + size * ranks
        if front.uneven is None and stop <= lengths.first_gap:
            turns = range(front.total + (partition - front.total) % partitions, stop, partitions)
            return LaneStep(Front(self.lanes, stop), self._even_block(turns), size)

        full, counts = size * self._members, front.counts()
        room = np.clip(lengths.limits - counts, 0, size * ranks)
        left = room.reshape(-1, partitions).sum(0)
        if self.apart and left[partition] < (full if self.layout.drop_last else 1):
            return None
        if self._shares_tail and left.min() < full and not self._pads(counts):
            # A partition has run short, so all ranks become one partition.
            partitions, full, left = 1, size * ranks, left.sum(keepdims=True)
            if left[0] < full and self.layout.drop_last:
                return None
        if not (most := min(int(left.max()), full)):
            return None
        gains, members = _lowest(counts, room, partitions, full), ranks // partitions
        member, partition = divmod(self.rank, partitions)
        own = _block(counts, gains, range(partition, self.lanes, partitions), member, members)
        return LaneStep(Front.of(counts + gains), own, -(-most // members))

    def _pads(self, counts: Indices) -> bool:
        """Whether a partition that has run short is still to pad its batches."""
        if not self._patient:
            return False
        lead = int(np.ptp(counts.reshape(-1, self._partitions).sum(0)))
        return lead < _LONG_PADDING * self.layout.batch_size * self._members

    def passed(self, front: Front, lengths: LaneEnds, most: int) -> Front | None:
        """The front after a step of `most` samples or fewer. None if the epoch has no more."""
        if most >= self.layout.batch_size * self.layout.world_size:
            step = self.step(front, lengths)
            return None if step is None else step.after
        counts = front.counts()
        gains = _lowest(counts, np.clip(lengths.limits - counts, 0, most), 1, most)
        return Front.of(counts + gains) if gains.any() else None

    def relies_on(self, front: Front, lengths: LaneEnds) -> Front:
        """How far the lanes must reach for the step to `front` to stand."""
        return front

    @cached_property
    def own_lanes(self) -> tuple[int, ...]:
        """The lanes that this rank may be dealt samples of, until a lane ends."""
        size, count = self.layout.batch_size, len(self.partition_lanes)
        each, more = divmod(size * self._members, count)
        start = self.rank // self._partitions * size
        # In any step, `more` of the partition's lanes give one sample more than the others.
        return tuple(
            lane
            for n, lane in enumerate(self.partition_lanes)
            if each * n + max(0, more - (count - n)) < start + size
            and each * (n + 1) + min(more, n + 1) > start
        )

    def reporter(self, lane: int) -> int:
        """The one rank that tells the others how long `lane` is. It is among its own."""
        n, partition = divmod(lane, self._partitions)
        return n * self._members // len(self.partition_lanes) * self._partitions + partition

    def worker(self, source: int, lane: int, workers: int) -> int:
        """The one that reads a lane of a source. This rank's lanes go to them in turn."""
        place, partition = divmod(lane, self._partitions)
        return (place + partition - self.rank % self._partitions + source) % workers

    def _even_block(self, turns: range) -> Sequence[int]:
        """`_block` for a range of a partition's turns, in a time that does not grow with it."""
        if self._members == 1:
            return turns
        count, first = len(self.partition_lanes), turns.start % self.lanes // self._partitions
        each, more = divmod(len(turns), count)

        def before(n: int) -> int:
            """The turns in the partition's first `n` lanes. `more` from `first` on are longer."""
            wrapped = min(n, max(first + more - count, 0))
            return each * n + max(min(n, first + more) - first, 0) + wrapped

        own, size = list[int](), self.layout.batch_size
        start = self.rank // self._partitions * size
        while len(own) < size:
            n = bisect_right(range(count), start + len(own), key=before) - 1
            own += turns[(n - first) % count :: count][start + len(own) - before(n) :][
                : size - len(own)
            ]
        return sorted(own)


def _lowest(counts: Indices, room: Indices, partitions: int, most: int) -> Indices:
    """How many of its partition's `most` lowest turns each lane has, if it has `room` for more.

    The lanes fill up to one level, as with water, and the first of them get what is left over.
    """
    counts, room = counts.reshape(-1, partitions), room.reshape(-1, partitions)

    def below(level: Indices) -> Indices:
        gains: Indices = np.minimum(np.maximum(level - counts, 0), room)
        return gains

    going = room > 0
    top = (counts * going).max(0)
    level = np.where(going, counts, top).min(0) + most // np.maximum(going.sum(0), 1)
    top += most // np.maximum((room >= most).sum(0), 1) + 1  # The level need be no higher.
    for bit in reversed(range(int(((top - level) * going.any(0)).max()).bit_length())):
        level += (below(level + 2**bit).sum(0) <= most) * 2**bit
    gains = below(level)
    more = below(level + 1) - gains
    gains += more * (more.cumsum(0) <= most - gains.sum(0))
    return gains.ravel()


def _block(counts: Indices, gains: Indices, among: range, member: int, members: int) -> list[int]:
    """With the turns laid out lane after lane, a rank shares few lanes with its neighbours."""
    stops = gains[among.start :: among.step].cumsum()
    each, more = divmod(int(stops[-1]), members)
    places = np.arange(each + (member < more)) + member * each + min(member, more)
    numbers = stops.searchsorted(places, "right")
    lanes = among.start + numbers * among.step
    indices = counts[lanes] + gains[lanes] + places - stops[numbers]
    return sorted((indices * len(counts) + lanes).tolist())
