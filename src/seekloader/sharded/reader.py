"""The lanes that one worker reads, and the queue through which the loop's process asks for them.

A batch has samples from several workers, so workers give samples, and the loop's process collates.
"""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from seekloader.packing.batches import Pack, as_pack, copies_in
from seekloader.sharded.arrangement import Arrangement
from seekloader.sharded.faults import Crashes, CrashTrace, Fault
from seekloader.sharded.lane import Lane
from seekloader.sharded.shards import ShardList
from seekloader.sharded.slots import Appends
from seekloader.sharded.spill import Spills
from seekloader.sharded.stream import ShardedStream
from seekloader.sharded.windows import Anchor, Extent, LaneSource
from seekloader.workers.concurrency import Calls, ReadPool
from seekloader.workers.executor import Executor
from seekloader.workers.guard import Stop
from seekloader.workers.options import Options
from seekloader.workers.pool import Prefetch
from seekloader.workers.reader import ReadContext, Reader, Reply

_IDLE_SLICE = 0.001  # seconds of reading ahead between two looks for work
_MOST_AHEAD = 3  # windows
_SMALL = 2**16  # bytes of a tensor


class LaneSettings(NamedTuple):
    """What the lanes' samples depend on. A reader keeps its lanes open while this stays equal."""

    seed: int
    epoch: int
    arrangement: Arrangement
    appends: tuple[Appends, ...]
    max_errors: int
    seeds_samples: bool
    serial: tuple[int, int]
    """It changes whenever samples that the loop has had may be asked for again."""
    crashes: Crashes


class _Start(NamedTuple):
    settings: LaneSettings
    is_successor: bool = False
    """Whether another worker has replied from these settings, and then died."""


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
    """The size of a window that has been slow to read since the last reply, or 0."""
    digests: dict[int, int]
    """See `Lane.digests`."""


class LaneReader(Reader):
    """Its work is a list of `LaneRequest`s. It gives their samples, and a `LaneReply` for each."""

    def __init__(self, stream: ShardedStream) -> None:
        self._stream = stream
        self.options: Options | None = None
        self._settings: LaneSettings | None = None
        self._sources: list[LaneSource] = []
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._pool: ReadPool | None = None  # with `concurrency`

    def start(self, state: _Start) -> None:
        settings, self._is_successor = state
        for lane in self._lanes.values():
            lane.report_again()
        if settings != self._settings:
            self.close()
            assert self.options is not None
            self._settings = settings
            self._seeder = self.options.seeder(settings.seed, settings.epoch, "transform")
            self._sources = [self._source(n, settings) for n in range(len(settings.appends))]

    def read(self, work: list[LaneRequest], context: ReadContext) -> Reply:
        assert self._settings is not None and self.options is not None
        # While the place of a crash is sought, a worker does one thing at a time.
        is_threaded = self.options.concurrency and self._settings.crashes.path is None
        if (pool := context.pool() if is_threaded else None) is not self._pool:
            self._close_lanes()  # What they wait for has ended with the old one.
            self._pool = pool
        for ask in work:
            self._prepare(ask, context)
        try:
            if pool is not None:
                self._read_side_by_side(work, pool, context)
        except Stop as stop:
            error = stop.error
        else:
            return self._reply(work, context)
        raise error

    def _reply(self, work: list[LaneRequest], context: ReadContext) -> Reply:
        assert self._settings is not None
        seed = self._seeder.seed if self._settings.seeds_samples else None
        samples: list[Any] = []
        replies = []
        for ask in work:
            lane, reach = self._lanes[ask.source, ask.lane], max(ask.stop, ask.reach)
            lane.reach(reach, context.heartbeat)
            if ask.indices and lane.extent.known < ask.stop:
                raise RuntimeError(
                    f"Lane {ask.lane} ends after {lane.extent.known} samples here, but has more on "
                    "another rank. read() must give the same samples of a shard on every rank."
                )
            faults, failed = lane.report_faults(reach), []
            for index in ask.indices:
                if type(sample := lane.take(index, seed)) is Fault:
                    faults.append(sample)
                    failed.append(index)
                else:
                    samples.append(sample)
                context.heartbeat()
            found = lane.anchor(ask.stop), lane.extent, lane.is_final, lane.ended and lane.is_final
            replies.append(
                LaneReply(*found, lane.draws, faults, failed, lane.slow_window, lane.digests)
            )
            lane.slow_window, lane.digests = 0, {}
        if (trace := self._sources[0].trace) is not None:
            trace.leave()
        sent = samples if get_worker_info() is None else _for_sending(samples)
        return Reply(sent, True, replies)

    def _read_side_by_side(
        self, work: list[LaneRequest], pool: ReadPool, context: ReadContext
    ) -> None:
        """Have threads read all that `work` needs, and go on to the windows after that."""
        needs: dict[Lane, int] = defaultdict(int)
        indices: dict[Lane, list[int]] = defaultdict(list)
        for ask in work:
            lane = self._lanes[ask.source, ask.lane]
            needs[lane] = max(needs[lane], ask.stop, ask.reach)
            indices[lane] += ask.indices
        rows_read = sum(lane.rows_read for lane in needs)

        def show_progress() -> None:
            nonlocal rows_read
            if rows_read != (rows_read := sum(lane.rows_read for lane in needs)):
                context.heartbeat()

        def wait(calls: Calls | None) -> None:
            if calls is not None:
                pool.wait(calls, show_progress)

        while short := [lane for lane, count in needs.items() if lane.lacks(count)]:
            for lane in short:
                lane.begin_window(pool)
            self._read_ahead(pool, context)
            for lane in short:
                wait(lane.under_way if lane.lacks(needs[lane]) else None)
                lane.finish_window(context.heartbeat)
        due = {lane: own for lane in needs if (own := lane.unfetched(indices[lane]))}
        for calls in [pool.start(lane.fetch, [own], urgent=True) for lane, own in due.items()]:
            wait(calls)
        self._read_ahead(pool, context)

    def _read_ahead(self, pool: ReadPool, context: ReadContext) -> None:
        for lane in self._lanes.values():
            lane.finish_window(context.heartbeat)
            if lane.has_room():
                lane.begin_window(pool)

    def follow(self, state: _Start, update: bool) -> _Start:
        """Only a worker that replaces the one that has replied is started from this."""
        return state if state.is_successor else _Start(state.settings, True)

    def idle(self) -> bool:
        """Read on in the lane that will need it first.

        Without this, one worker would wait while another reads a window, and then read its own.
        """
        if self._pool is not None:  # Its threads do so.
            return False
        if not (lanes := [lane for lane in self._lanes.values() if lane.has_room()]):
            return False
        lane = min(lanes, key=lambda lane: lane.extent.known - lane.asked)
        until = time.monotonic() + _IDLE_SLICE
        with suppress(Exception):  # The lane raises it again when its samples are needed.
            lane.reach(lane.extent.known + 1, lambda: time.monotonic() < until)
        return True

    def close(self) -> None:
        self._settings = self._pool = None
        self._close_lanes()

    def _close_lanes(self) -> None:
        lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.close()

    def name(self, work: list[LaneRequest]) -> str:
        oldest = {(ask.source, ask.lane): ask for ask in reversed(work)}
        shards = (Lane(self._sources[ask.source], ask.anchor).shard_name for ask in oldest.values())
        names = ", ".join(map(repr, dict.fromkeys(filter(None, shards))))
        return f"the samples of the shards from {names} on"

    def _source(self, number: int, settings: LaneSettings) -> LaneSource:
        arrangement, appends, crashes = (
            settings.arrangement,
            settings.appends[number],
            settings.crashes,
        )
        assert self.options is not None
        return LaneSource(
            self._stream._sources[number],
            self._stream._order(number, settings.seed, settings.epoch, arrangement, appends),
            arrangement.windows[number],
            transforms_of(self._stream._sources[number], self.options),
            has_sequences=arrangement.has_parts,
            max_errors=settings.max_errors,
            trace=CrashTrace(crashes, number) if any(crashes) else None,
            latest=[],
            spills=Spills(),
        )

    def _prepare(self, ask: LaneRequest, context: ReadContext) -> None:
        key, source = (ask.source, ask.lane), self._sources[ask.source]
        lane = self._lanes.get(key)
        if lane is None or lane.floor > ask.floor or lane.extent.known < ask.anchor.first:
            if lane is not None:
                lane.close()
            lane = self._lanes[key] = Lane(source, ask.anchor)
            source.spills.add_lane(ask.lane, context.heartbeat)
            if self._is_successor:  # What killed the last worker would do so again at every step.
                lane.waits_until = ask.stop + _MOST_AHEAD * source.window
        lane.asked = ask.stop
        lane.release(ask.floor)


def transforms_of(source: ShardList, options: Options) -> tuple[Callable[[Any], Any], ...]:
    return tuple(one for one in (source.transform, options.transform) if one is not None)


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
        reader: LaneReader,
        seeds: tuple[int, ...],
        settings: LaneSettings,
    ) -> None:
        self.workers = max(options.num_workers, 1)
        self.is_concurrent = options.concurrency is not None
        self._messages = (options.prefetch_factor or 2) * options.num_workers
        self._unread: deque[tuple[int, Any]] = deque()
        plan = iter(()) if options.num_workers else iter(self._unread.popleft, None)
        reader.options = options
        reader.start(start := _Start(settings))  # This copy names a dead worker's shards.
        self._results = executor.run(options, reader, plan, seeds, [start] * self.workers)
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
    kind: type
    keys: tuple[Any, ...] | None
    """None if the samples are tuples."""
    columns: list[Any]


class _WithPacks(NamedTuple):
    samples: list[Any]
    packs: list[Pack]
    """They share their tensors with the samples, which stacking would undo."""


def _for_sending(samples: list[Any]) -> Any:
    """The main process collates them, and must know what was made from packs."""
    samples = list(map(as_pack, samples))
    packs = copies_in(samples)
    return _WithPacks(samples, packs) if packs else _stacked(samples)


def _stacked(samples: list[Any]) -> Any:
    """With the small tensors that they have alike in one: to send one costs more than a copy."""
    first = samples[0] if len(samples) > 1 else None
    kind = type(first)
    if first is None or any(type(sample) is not kind for sample in samples):
        return samples
    if kind is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        alike = first.nbytes <= _SMALL and all(_is_like(first, sample) for sample in samples)
        return torch.stack(samples) if alike else samples
    if kind in (dict, Pack) and first and all(list(sample) == list(first) for sample in samples):
        return _Columns(kind, tuple(first), [_stacked([s[key] for s in samples]) for key in first])
    if kind is tuple and first and all(len(sample) == len(first) for sample in samples):
        return _Columns(
            kind, None, [_stacked(list(column)) for column in zip(*samples, strict=True)]
        )
    return samples


def _unstacked(stacked: Any) -> list[Any]:
    if type(stacked) is _WithPacks:
        return stacked.samples
    if type(stacked) is not _Columns:
        return list(stacked)
    rows = zip(*map(_unstacked, stacked.columns), strict=True)
    kind, keys = stacked.kind, stacked.keys
    return list(rows) if keys is None else [kind(zip(keys, row, strict=True)) for row in rows]


def _is_like(first: torch.Tensor, other: torch.Tensor) -> bool:
    plain = other.is_cpu and other.layout is torch.strided and not other.is_nested
    plain = plain and not (other.requires_grad or other.is_quantized or vars(other))
    return (
        plain and other.is_contiguous() and (other.dtype, other.shape) == (first.dtype, first.shape)
    )
