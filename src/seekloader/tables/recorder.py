"""Putting a map-style step on record as open, with the rows of all ranks."""

import copy

from seekloader.orders.dealing import Epoch, Layout, SampleQueue, Step
from seekloader.samplers.tracker import Tracker
from seekloader.state.commits import Commits, OpenStep, SavePoint, dealt_in
from seekloader.state.format import State
from seekloader.state.history import Place


class Recorder:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._twins: tuple[Epoch, Epoch] | None = None

    def record(self, span: Step, rank: int, layout: Layout, size: int) -> None:
        """`span` is the step at the cursor, and has `size` places in this rank's batch."""
        ledger, sampling = self._tracker.ledger, self._tracker.sampling
        place = ledger.progress.cursor
        after, queue = place.dealt_in(layout).after(span), self._tracker.queue(place)
        before, end = SavePoint(place), None
        if sampling.pure:
            # An epoch computes ahead for one rank's positions, so all ranks' need a copy of it.
            if self._twins is None or self._twins[0] is not queue.epoch:
                self._twins = queue.epoch, copy.copy(queue.epoch)
            queue = SampleQueue(self._twins[1], place.position, place.backlog)
        else:
            # A custom sampler cannot say later what a state needed here.
            before = SavePoint(place, sampling.save(place))
            if span.last and span.stop:
                inside = after._replace(epoch=place.epoch, position=span.stop)
                end = SavePoint(inside, sampling.save(inside))
        step = queue.step(layout)
        assert step is not None and ledger.commits is not None
        dealt = dealt_in(queue, step, layout)
        ledger.commits.record(
            OpenStep(place.step, before, size, dealt, span.size, rank), after, end
        )


def with_later_changes(saved: State, place: Place, tracker: Tracker, rank: int) -> State:
    """`saved`, the state at `place`, with what the loop has changed while the next step is open."""
    progress, latest = tracker.ledger.progress, tracker.ledger.entry.latest
    commits = Commits(tracker.ledger.notices)
    commits.restart(place.step)
    if latest is not None and progress.cursor.step > place.step:  # Else its epoch had none left.
        if latest.step != place.step:
            return saved
        place = place if place.epoch == latest.epoch else place.moved(latest.epoch)
        queue, layout = tracker.queue(place), latest.layout
        step = queue.step(layout)
        assert step is not None
        opened = OpenStep(place.step, SavePoint(place), 1, dealt_in(queue, step, layout), 0, rank)
        commits.record(opened, place.dealt_in(layout).after(latest.span))
    now = tracker.state(commits)
    return saved._replace(place=now.place, extra=now.extra)
