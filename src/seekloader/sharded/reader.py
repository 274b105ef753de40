"""The lanes that one worker reads, and the queue through which the loop's process asks for them.

A batch has samples from several workers, so workers give samples, and the loop's process collates.
"""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from seekloader.sharded.lane import Anchor, Extent, Fault, Lane
from seekloader.sharded.lanes import Appends
from seekloader.sharded.stream import ShardedStream
from seekloader.workers.executor import Executor
from seekloader.workers.options import Options
from seekloader.workers.pool import Prefetch
from seekloader.workers.reader import ReadContext, Reader, Reply

_IDLE_SLICE = 0.001  # seconds of reading ahead between two looks for work
_SMALL = 2**16  # bytes of a tensor


class LaneSettings(NamedTuple):
    """What the lanes' samples depend on. A reader keeps its lanes open while this stays equal."""

    seed: int
    epoch: int
    lanes: int
    appends: tuple[Appends, ...]
    max_errors: int
    seeds_samples: bool
    serial: tuple[int, int]
    """It changes whenever samples that the loop has had may be asked for again."""


class LaneRequest(NamedTuple):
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


class LaneReply(NamedTuple):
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
    """Its work is a list of `LaneRequest`s. It gives their samples, and a `LaneReply` for each."""

    def __init__(self, stream: ShardedStream) -> None:
        self._stream = stream
        self.options: Options | None = None
        self._settings: LaneSettings | None = None
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._asked: dict[tuple[int, int], int] = {}  # the latest `stop`

    def start(self, state: LaneSettings) -> None:
        if state != self._settings:
            self.close()
            assert self.options is not None
            self._settings = state
            self._seeder = self.options.seeder(state.seed, state.epoch, "transform")

    def read(self, work: list[LaneRequest], context: ReadContext) -> Reply:
        assert self._settings is not None
        seed = self._seeder.seed if self._settings.seeds_samples else None
        samples: list[Any] = []
        answers = []
        for ask in work:
            lane = self._lane(ask, self._settings)
            reach = max(ask.stop, ask.reach)
            lane.reach(reach, context.heartbeat)
            if ask.indices and lane.known < ask.stop:
                raise RuntimeError(
                    f"Lane {ask.lane} ends after {lane.known} samples here, but has more on "
                    "another rank. read() must give the same samples of a shard on every rank."
                )
            taken = []
            for index in ask.indices:
                taken.append(lane.take(index, seed))
                context.heartbeat()
            faults = [fault for index, fault in lane.faults if index <= reach]
            del lane.faults[: len(faults)]
            failed = [i for i, s in zip(ask.indices, taken, strict=True) if type(s) is Fault]
            faults += [sample for sample in taken if type(sample) is Fault]
            samples += [sample for sample in taken if type(sample) is not Fault]
            is_final, slow, lane.slow_window = not lane.faults, lane.slow_window, 0
            found = lane.extent, is_final, lane.ended and is_final, lane.draws
            answers.append(LaneReply(lane.anchor(ask.stop), *found, faults, failed, slow))
        return Reply(samples if get_worker_info() is None else _stacked(samples), None, answers)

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
        lanes, self._lanes, self._settings = self._lanes, {}, None
        for lane in lanes.values():
            lane.close()

    def name(self, work: list[LaneRequest]) -> str:
        oldest = {(ask.source, ask.lane): ask for ask in reversed(work)}
        shards = (self._shard_at(ask) for ask in oldest.values())
        return f"the samples of the shards from {', '.join(map(repr, filter(None, shards)))} on"

    def _shard_at(self, ask: LaneRequest) -> str | None:
        assert self._settings is not None
        return self._new_lane(ask, self._settings).shard_name

    def _lane(self, ask: LaneRequest, settings: LaneSettings) -> Lane:
        key = ask.source, ask.lane
        lane = self._lanes.get(key)
        if lane is None or lane.floor > ask.floor or lane.known < ask.anchor.first:
            if lane is not None:
                lane.close()
            lane = self._lanes[key] = self._new_lane(ask, settings)
        self._asked[key] = ask.stop
        lane.release(ask.floor)
        return lane

    def _new_lane(self, ask: LaneRequest, settings: LaneSettings) -> Lane:
        stream = self._stream
        order = stream._order(
            ask.source, settings.seed, settings.epoch, settings.lanes, settings.appends[ask.source]
        )
        return Lane(stream._sources[ask.source], order, ask.anchor, settings.max_errors)


Answered = tuple[LaneRequest, LaneReply, dict[int, Any]]
"""With the samples by index."""


class RequestQueue:
    """Answers come in the order of asking. Without workers, the work is done only then.

    A worker cannot answer while it is inside a long call of `read`, and every step needs every
    worker. So where windows are slow to read, several steps go into each message, until about a
    window is under way. The loop and the other workers then go on meanwhile.
    """

    def __init__(
        self,
        executor: Executor,
        options: Options,
        reader: Reader,
        seeds: tuple[int, ...],
        settings: LaneSettings,
    ) -> None:
        self.workers = max(options.num_workers, 1)
        self._messages = (options.prefetch_factor or 2) * options.num_workers
        self._unread: deque[tuple[int, Any]] = deque()
        plan = iter(()) if options.num_workers else iter(self._unread.popleft, None)
        self._results = executor.run(options, reader, plan, seeds, [settings] * self.workers)
        self._order: deque[int] = deque()  # the worker of each ask
        self._held: dict[int, list[LaneRequest]] = defaultdict(list)
        self._away = Counter[int]()  # messages, by worker
        self._arrived: dict[int, deque[Answered]] = defaultdict(deque)
        self._steps_held, self._group, self._slow_window = 0, 1, 0
        self._trial = 1  # messages with samples to come back before their size is known

    @property
    def depth(self) -> int:
        """How many steps to have under way, the one that the loop waits for included."""
        return (self._messages + 1) * self._group

    def send(self, asks: list[tuple[int, LaneRequest]], pace: float) -> None:
        """One step's asks, each with its worker. `pace` is the samples that a lane gives a step."""
        for worker, ask in asks:
            self._order.append(worker)
            self._held[worker].append(ask)
        self._steps_held += 1
        if self._steps_held < self._group:
            return
        self._flush()
        if isinstance(self._results, Prefetch) and not self._trial:
            wanted = math.ceil(self._slow_window / pace / self._messages)
            fits = self._group * self._results.room() // ((self._messages + 1) * self.workers)
            if (group := max(min(wanted, fits), 1)) > self._group:
                self._group, self._trial = group, self._away.total() + self.workers

    def receive(self) -> Answered:
        worker = self._order.popleft()
        while not self._arrived[worker]:
            if not self._away[worker]:
                self._flush()
            result = next(self._results)
            self._away[result.worker] -= 1
            if self._trial and any(ask.indices for ask in result.work):
                self._trial -= 1
            samples = iter(_unstacked(result.holder.pop()))
            for ask, answer in zip(result.work, result.note, strict=True):
                own = {index: next(samples) for index in ask.indices if index not in answer.failed}
                self._arrived[result.worker].append((ask, answer, own))
                self._slow_window = max(self._slow_window, answer.slow_window)
        return self._arrived[worker].popleft()

    def slow_down(self) -> None:
        """What was under way has been thrown away, as it may be again."""
        self._group, self._slow_window = 1, 0

    def _flush(self) -> None:
        for worker, asks in self._held.items():
            self._away[worker] += 1
            if isinstance(self._results, Prefetch):
                self._results.send(worker, asks)
            else:
                self._unread.append((worker, asks))
        self._held, self._steps_held = defaultdict(list), 0


class _Columns(NamedTuple):
    keys: tuple[Any, ...] | None
    """None if the samples are tuples."""
    columns: list[Any]


def _stacked(samples: list[Any]) -> Any:
    """With the small tensors that they have alike in one: to send one costs more than a copy."""
    first = samples[0] if len(samples) > 1 else None
    kind = type(first)
    if first is None or any(type(sample) is not kind for sample in samples):
        return samples
    if kind is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        alike = first.nbytes <= _SMALL and all(_is_like(first, sample) for sample in samples)
        return torch.stack(samples) if alike else samples
    if kind is dict and first and all(list(sample) == list(first) for sample in samples):
        return _Columns(tuple(first), [_stacked([s[key] for s in samples]) for key in first])
    if kind is tuple and first and all(len(sample) == len(first) for sample in samples):
        return _Columns(None, [_stacked(list(column)) for column in zip(*samples, strict=True)])
    return samples


def _unstacked(stacked: Any) -> list[Any]:
    if type(stacked) is not _Columns:
        return list(stacked)
    rows = zip(*map(_unstacked, stacked.columns), strict=True)
    keys = stacked.keys
    return list(rows) if keys is None else [dict(zip(keys, row, strict=True)) for row in rows]


def _is_like(first: torch.Tensor, other: torch.Tensor) -> bool:
    plain = other.is_cpu and other.layout is torch.strided and not other.is_nested
    plain = plain and not (other.requires_grad or other.is_quantized or vars(other))
    return (
        plain and other.is_contiguous() and (other.dtype, other.shape) == (first.dtype, first.shape)
    )
