"""Planning the steps of a pass over a sharded stream, and asking the workers for their samples."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from seekloader.orders.keys import Indices
from seekloader.sharded.faults import Fault
from seekloader.sharded.front import Front, LaneEnds
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import LaneDealer, LaneStep
from seekloader.sharded.lengths import LaneLengths
from seekloader.sharded.mixture import LaneMixture
from seekloader.sharded.pass_store import PassStore, check_same_start
from seekloader.sharded.reader import LaneRequest, RequestQueue


class StepSamples(NamedTuple):
    """This rank's part of a step."""

    turns: list[int]
    samples: list[Any]
    size: int
    """The most that any rank was dealt."""
    after: LaneState
    last: bool


class _Sent(NamedTuple):
    step: LaneStep
    after: LaneState
    last: bool
    turns: dict[tuple[int, int, int], int]
    """By source, lane and index."""
    asks: list[LaneRequest]


class _NotYet(Exception):
    """It cannot be told without waiting whether the lanes have a step's samples."""


class StepPlanner:
    """Yields this rank's part of each step.

    Args:
        lengths: None for an endless stream.
        store: None unless other ranks may read this rank's shards, and can be talked to.
        checks: Whether to raise if lanes that share a shard find other samples in it.
        mixture: Gives the weights from a state on.
        spend: Raises unless the faults may be passed over.
    """

    def __init__(
        self,
        state: LaneState,
        dealer: LaneDealer,
        requests: RequestQueue,
        lengths: LaneLengths | None,
        store: PassStore | None,
        mixture: Callable[[LaneState], LaneMixture | None],
        spend: Callable[[list[Fault]], None],
        seed: int,
        checks: bool,
    ) -> None:
        self.state = state
        """As of the latest step that was given."""
        self.draws = False
        """Whether `read` has been seen to draw from the global generators."""
        self._store, self._spend = store, spend
        self._dealer, self._requests, self._lengths = dealer, requests, lengths
        self.ended = LaneEnds(dealer.lanes) if lengths is None else lengths.ended
        self._mixture_from, self._mixture, self._seed = mixture, mixture(state), seed
        self._digests: dict[int, int] | None = {} if checks else None
        # Whether other ranks may read this rank's lanes, and not just parts of its shards.
        self._shared = store if lengths or dealer.shares_lanes else None
        self._begun: set[tuple[int, int]] = set()  # the lanes that have had a request
        self._sent: deque[_Sent] = deque()
        self._next: LaneStep | None = None  # the step after those sent, if it is known

    def pass_over(self, position: int, dealer: LaneDealer | None = None) -> bool:
        """Go on to `position` with nothing transformed, and say whether the epoch has it.

        `dealer` has the layout to do it in, if that is not this rank's.
        """
        dealer = dealer or self._dealer
        step = dealer.layout.batch_size * dealer.layout.world_size
        while (left := position - self.state.position) > 0:
            assert self._lengths is not None  # An endless stream gets there by arithmetic.
            self._lengths.prepare(self.state.front, min(left, step))
            front = dealer.passed(self.state.front, self.ended, left)
            if front is None:
                return False
            if self._is_sure(front, wait=True):
                self.state = self.state._replace(front=front)
        return True

    def __iter__(self) -> Iterator[StepSamples]:
        while True:
            if (mixture := self._mixture_from(self.state)) is not self._mixture:
                for _ in range(sum(len(sent.asks) for sent in self._sent)):
                    self._spend(self._requests.receive()[1].faults)
                self._requests.slow_down()
                self._mixture, self._next, self._sent = mixture, None, deque()
            self._top_up()
            if not self._sent:
                return
            yield self._receive(self._sent.popleft())

    def rest(self) -> None:
        """Another planner goes on from here."""
        if self._lengths is not None:
            self._lengths.post(self.state)

    def close(self) -> None:
        if self._lengths is not None:
            self._lengths.post(self.state, "gone")

    def _top_up(self) -> None:
        """Waiting for other ranks is safe only for the very next step, which they need too."""
        sent = self._sent
        while len(sent) < self._requests.depth and not (sent and sent[-1].last):
            before = sent[-1].after if sent else self.state
            try:
                step = self._next = self._next or self._step_from(before.front)
                if step is None:
                    return
                self._next = self._step_from(step.after)
            except _NotYet:
                return
            sent.append(self._send(before, step, last=self._next is None))

    def _step_from(self, front: Front) -> LaneStep | None:
        if (lengths := self._lengths) is None:
            return self._dealer.step(front, self.ended)
        layout = self._dealer.layout
        while True:
            lengths.prepare(front, layout.batch_size * layout.world_size)
            if (step := self._dealer.step(front, self.ended)) is None:
                return None
            if self._is_sure(step.after, wait=not self._sent):
                lengths.note_step(front, step.after)
                return step

    def _is_sure(self, front: Front, wait: bool) -> bool:
        """Whether the lanes reach `front`. If not, one has been found to end: plan again."""
        lengths = self._lengths
        assert lengths is not None
        if lengths.reach(front := self._dealer.relies_on(front, lengths.ended)):
            return True
        ended, since = len(lengths.ended), time.monotonic()
        while True:
            lengths.post(self.state)
            lengths.enquire(front, time.monotonic() - since)
            if len(lengths.ended) > ended and (front.is_even or lengths.ended.lack(front)):
                return False
            if lengths.reach(front):
                return True
            if not wait:
                raise _NotYet
            if to_read := lengths.to_read(front, time.monotonic() - since).items():
                asks = [self._ask(0, lane, self.state.taken(0, lane), (), n) for lane, n in to_read]
                self._collect(self._submit(asks), self.state)

    def _send(self, before: LaneState, step: LaneStep, last: bool) -> _Sent:
        lanes, after = self._dealer.lanes, before._replace(front=step.after)
        if self._mixture is None or before.counts is None:
            turns = {(0, t % lanes, t // lanes): t for t in step.turns if t not in before.given}
        else:
            span = self._seed, before.counts, before.front.total, step.after.total
            every, sources, _ = self._mixture.sources(*span)
            turns = _mixed(step.turns, before, every, sources)
            after = after._replace(counts=self._mixture.moved(*span))
        wanted: dict[tuple[int, int], list[int]] = defaultdict(list)
        for source, lane, index in turns:
            wanted[source, lane].append(index)
        followed = () if self._lengths is None else self._lengths.followed
        due = self._lengths.due(step.after, self._requests.depth + 1) if self._lengths else {}
        for lane in followed:
            if lane in due or after.taken(0, lane) > before.taken(0, lane):
                wanted.setdefault((0, lane), [])
        if self._requests.is_concurrent and not self._begun:  # Threads open them all meanwhile.
            shares = self._mixture.shares_at(before.front.total) if self._mixture else (1,)
            for source, lane in before.arrangement.within(self._dealer.own_lanes):
                if shares[source] and before.taken(source, lane) == after.taken(source, lane):
                    wanted.setdefault((source, lane), [])
        asks = []
        for (source, lane), indices in wanted.items():
            reach = stop = after.taken(source, lane)
            if self._lengths is not None and lane in followed:
                # Far enough for the reply to let the steps in flight by then be planned.
                ahead = (stop - before.taken(source, lane)) * (self._requests.depth + 1)
                reach = max(self._lengths.rounded(lane, stop + ahead), due.get(lane, 0))
            asks.append(self._ask(source, lane, stop, indices, reach))
        return _Sent(step, after, last, turns, self._submit(asks))

    def _ask(
        self, source: int, lane: int, stop: int, indices: Sequence[int], reach: int
    ) -> LaneRequest:
        floor, anchor = self.state.taken(source, lane), self.state.anchor(source, lane)
        if (source, lane) not in self._begun:
            self._begun.add((source, lane))
            if self._shared is not None and floor > anchor.first + anchor.seen:
                anchor = max(anchor, self._shared.anchor(source, lane, floor) or anchor)
                self.state = self.state._replace(
                    anchors={**self.state.anchors, (source, lane): anchor}
                )
        floor = max(floor, anchor.first)  # It is behind while a route is retraced.
        return LaneRequest(source, lane, anchor, floor, stop, indices, reach)

    def _submit(self, asks: list[LaneRequest]) -> list[LaneRequest]:
        """Send each ask to its lane's worker."""
        layout, workers = self._dealer.layout, self._requests.workers
        work = [(self._dealer.worker(ask.source, ask.lane, workers), ask) for ask in asks]
        lanes = self._dealer.lanes * max(self.state.arrangement.widths)
        self._requests.send(work, layout.batch_size * layout.world_size / lanes)
        return asks

    def _collect(
        self, asks: list[LaneRequest], after: LaneState
    ) -> dict[tuple[int, int, int], Any]:
        """Move on to `after`, and return the samples by source, lane and index."""
        samples: dict[tuple[int, int, int], Any] = {}
        anchors, lengths = self.state.anchors, self._lengths
        if lengths and self._store and lengths.must_read({a.lane: a.reach for a in asks}):
            lengths.post(self.state, "reading")
        for _ in asks:
            ask, answer, own = self._requests.receive()
            key = ask.source, ask.lane
            samples |= {(*key, index): sample for index, sample in own.items()}
            if answer.faults:  # It comes first: no rank is to hear of a lane that an error cut off.
                self._spend(answer.faults)
            self.draws |= answer.draws
            if answer.anchor is not None and answer.anchor != anchors.get(key):
                anchors = {**anchors, key: answer.anchor}
                if self._shared is not None:
                    self._shared.note_anchor(*key, answer.anchor)
            if lengths is not None:
                lengths.learn(ask.lane, answer.extent.known, answer.ended)
            if self._shared is not None and answer.is_final:
                self._shared.note(*key, answer.extent)
            for visit, digest in answer.digests.items() if self._digests is not None else ():
                self._compare(visit, digest)
        self.state = after._replace(anchors=anchors)
        return samples

    def _compare(self, visit: int, digest: int) -> None:
        assert self._digests is not None
        check_same_start(self._digests.setdefault(visit, digest), digest)
        if self._store is not None:
            self._store.note_start(visit, digest)

    def _receive(self, sent: _Sent) -> StepSamples:
        samples = self._collect(sent.asks, sent.after)
        if self._store is not None:
            self._store.step(sent.last)
        if self._lengths is not None:
            self._lengths.post(self.state)
        keys = sorted(samples, key=sent.turns.__getitem__)
        turns, rows = [sent.turns[key] for key in keys], [samples[key] for key in keys]
        return StepSamples(turns, rows, sent.step.size, self.state, sent.last)


def _mixed(
    own: Sequence[int], before: LaneState, turns: Indices, sources: Indices
) -> dict[tuple[int, int, int], int]:
    """This rank's turns by source, lane and index. `turns` has all those in their lanes."""
    assert before.counts is not None
    lanes, widths, wanted, found = before.front.lanes, before.arrangement.widths, set(own), {}
    counts = {lane: before.counts.of(lane).tolist() for lane in {turn % lanes for turn in own}}
    for turn, source in zip(turns.tolist(), sources.tolist(), strict=True):
        if (taken := counts.get(turn % lanes)) is not None:
            if turn in wanted:
                index, n = divmod(taken[source], widths[source])
                found[source, turn % lanes + n * lanes, index] = turn
            taken[source] += 1
    return found
