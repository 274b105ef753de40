"""How many lanes a run has, and how many samples each holds."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from seekloader.sharded.slots import NEARLY_ALL

MAX_LANES = 2**20
MAX_LANES_A_SHARD, MAX_LANES_A_RANK = 2**14, 2**12
_MIXED = 10  # shards that a step draws on by default
_HELD, _LEAST_WINDOW = 1024, 8  # samples in the windows of one process by default, and in each


class Arrangement(NamedTuple):
    """How a run reads its sources. It is fixed with the run's first batch."""

    lanes: int
    widths: tuple[int, ...]
    """How many lanes each source has for each of `lanes`, which takes from them in turn.

    It lets each source of a mixture have as many lanes as it would have alone.
    """
    windows: tuple[int, ...]
    """For each lane of each source."""
    passed: tuple[int, ...]
    """The sources' `window` arguments, which a process's lanes may divide. If none, `windows`."""
    has_parts: bool = True
    """If not, lanes never share a shard, and sequences are read like any iterable."""
    pads_apart: bool = False
    """See `LaneDealer`."""
    is_evened: bool = False
    """Whether it is a mixture whose sources come to its lanes alike, and not by chance."""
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
        matters = left * NEARLY_ALL > shards if endless else left < _MIXED and left * 100 > shards
        return left if matters else 0

    return min(range(_MIXED + -_MIXED % readers, 2 * _MIXED + 1, readers), key=left_over)


def lane_window(lanes: int, readers: int, held: int | None = None) -> int:
    """One that shrinks as a process's lanes grow, so that its memory does not."""
    held = held or _HELD
    return max(held // -(-lanes // readers), min(held, _LEAST_WINDOW))
