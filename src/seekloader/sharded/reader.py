"""The lanes that one worker reads. It gives samples, and the main process collates them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.sharded.bundles import bundle
from seekloader.sharded.lane import Anchor, Extent, Fault, Lane
from seekloader.sharded.shards import Growth
from seekloader.sharded.stream import ShardedStream
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext, Reader, Reply

_IDLE_SLICE = 0.001  # seconds of reading ahead between two looks for work


class Run(NamedTuple):
    """What the lanes' samples depend on. A reader keeps its lanes open while this stays equal."""

    seed: int
    epoch: int
    lanes: int
    growth: tuple[Growth, ...]
    max_errors: int
    seeds_samples: bool
    serial: tuple[int, int]


class Ask(NamedTuple):
    """A request to one lane of one source. It holds all that a new worker needs to answer it."""

    source: int
    lane: int
    anchor: Anchor
    floor: int
    """The lane's samples that the loop has been handed, on any rank."""
    stop: int
    """Those that it will have been after this step."""
    indices: Sequence[int]
    reach: int = 0
    """How far to read in any case, to find out whether the lane goes on."""


class Answer(NamedTuple):
    anchor: Anchor | None
    """The anchor at `stop`, if it is a new one."""
    extent: Extent
    is_final: bool
    """Whether all errors on the way there are among those reported, so that it stands."""
    ended: bool
    draws: bool
    faults: list[Fault]
    failed: list[int]
    """The indices whose transform raised. Their samples are left out."""
    slow_window: int
    """The size of a window that has been slow to read since the last answer, or 0."""


class LaneReader(Reader):
    """Its work is a list of `Ask`s. It replies with a list of samples and an `Answer` for each."""

    def __init__(self, stream: ShardedStream) -> None:
        self._stream = stream
        self.options: Options | None = None
        self._run: Run | None = None
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._asked: dict[tuple[int, int], int] = {}  # the latest `stop`

    def start(self, state: Run) -> None:
        if state != self._run:
            self.close()
            assert self.options is not None
            self._run, self._seeder = (
                state,
                self.options.seeder(state.seed, state.epoch, "transform"),
            )

    def read(self, work: list[Ask], port: ReadContext) -> Reply:
        assert self._run is not None
        seed = self._seeder.seed if self._run.seeds_samples else None
        samples: list[Any] = []
        answers = []
        for ask in work:
            lane = self._lane(ask, self._run)
            reach = max(ask.stop, ask.reach)
            lane.reach(reach, port.heartbeat)
            if ask.indices and lane.known < ask.stop:
                raise RuntimeError(
                    f"Lane {ask.lane} ends after {lane.known} samples here, but has more on "
                    "another rank. read() must give the same samples of a shard on every rank."
                )
            taken = []
            for index in ask.indices:
                taken.append(lane.take(index, seed))
                port.heartbeat()
            faults = [fault for index, fault in lane.faults if index <= reach]
            del lane.faults[: len(faults)]
            failed = [i for i, s in zip(ask.indices, taken, strict=True) if type(s) is Fault]
            faults += [sample for sample in taken if type(sample) is Fault]
            samples += [sample for sample in taken if type(sample) is not Fault]
            is_final, slow, lane.slow_window = not lane.faults, lane.slow_window, 0
            found = lane.extent, is_final, lane.ended and is_final, lane.draws
            answers.append(Answer(lane.anchor(ask.stop), *found, faults, failed, slow))
        return Reply(samples if get_worker_info() is None else bundle(samples), None, answers)

    def idle(self) -> bool:
        """Read on in the lane that will need it first.

        Without this, one worker would wait while another reads a window, and then read its own.
        """
        left = {
            key: lane.known - self._asked[key]
            for key, lane in self._lanes.items()
            if lane.has_room(self._asked[key])
        }
        if not left:
            return False
        lane, until = self._lanes[min(left, key=left.__getitem__)], time.monotonic() + _IDLE_SLICE
        with suppress(Exception):  # The lane raises it again when its samples are needed.
            lane.reach(lane.known + 1, lambda: time.monotonic() < until)
        return True

    def close(self) -> None:
        lanes, self._lanes, self._run = self._lanes, {}, None
        for lane in lanes.values():
            lane.close()

    def name(self, work: list[Ask]) -> str:
        oldest = {(ask.source, ask.lane): ask for ask in reversed(work)}
        shards = (self._shard_at(ask) for ask in oldest.values())
        return f"the samples of the shards from {', '.join(map(repr, filter(None, shards)))} on"

    def _shard_at(self, ask: Ask) -> str | None:
        assert self._run is not None
        return self._new_lane(ask, self._run).shard_name

    def _lane(self, ask: Ask, run: Run) -> Lane:
        key = ask.source, ask.lane
        lane = self._lanes.get(key)
        if lane is None or lane.floor > ask.floor or lane.known < ask.anchor.first:
            if lane is not None:
                lane.close()
            lane = self._lanes[key] = self._new_lane(ask, run)
        self._asked[key] = ask.stop
        lane.release(ask.floor)
        return lane

    def _new_lane(self, ask: Ask, run: Run) -> Lane:
        stream = self._stream
        order = stream._order(ask.source, run.seed, run.epoch, run.lanes, run.growth[ask.source])
        return Lane(stream._sources[ask.source], order, ask.anchor, run.max_errors)
