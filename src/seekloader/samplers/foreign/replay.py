"""Other people's samplers as a `Sampling`: run under the epoch's seed, and run again to resume."""

from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch

from seekloader.core.dealing import Layout, Step, count_steps
from seekloader.core.errors import StateError
from seekloader.core.history import Place
from seekloader.core.keys import derive_key
from seekloader.core.state import START_OVER, Identity, State, damaged
from seekloader.plain import from_plain
from seekloader.samplers.foreign import resume
from seekloader.samplers.foreign.record import Prefix, Record, decode_record
from seekloader.samplers.foreign.run import Run
from seekloader.samplers.foreign.sampler import ForeignSampler
from seekloader.samplers.sampling import Sampling

_KEPT_EPOCHS = 64
_PROBE = 4096


class _Visit(NamedTuple):
    """The epoch that the sampler is in. It is replaced whole, so a save never sees half of one."""

    seed: int
    epoch: int
    record: Record
    """Where the visit began. Until there is a run, this is what a state holds."""
    ends: bool
    run: Run | None = None
    over: bool = False
    """The cursor has been moved, so the epoch is to be read afresh."""
    loaded: Any = None
    """What the sampler said of its state after a restore, if it has not been run since."""


class ReplaySampling(Sampling):
    """`unit` is what a position counts."""

    pure = False

    def __init__(self, sampler: ForeignSampler, rows: int, unit: str) -> None:
        self.sampler, self.batched, self._rows, self._unit = sampler, sampler.batched, rows, unit
        by_state = "sampler-state" if sampler.stateful is sampler.top else "replay"
        self.resume = "exact" if sampler.trusted else by_state
        self._visit: _Visit | None = None
        self._handed = Step(0, 0, False)  # the visit's latest
        self._looked: tuple[int, int, Run] | None = None
        self._given: dict[int, Prefix] = {}  # what each earlier epoch handed over
        self._generators: dict[int, Any] = {}  # at each epoch's start

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_looked": None}

    def identity(self) -> Identity:
        return Identity("replay", self._rows, {"sampler": self.sampler.name, "unit": self._unit})

    def length(self) -> int | None:
        known = self.sampler.trusted and self._unit == "sample" and not self.batched
        return len(self.sampler.top) if known else None

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        if not isinstance(self.sampler.top, Sized):
            name = self.sampler.name
            raise TypeError(f"The loader has no length, because {name} has no __len__.")
        if self.batched and position:
            position = self.open(seed, epoch, position).prefix(position).batches
        return count_steps(max(self.sampler.count(seed, epoch) - position, 0), layout, rank)

    def open(self, seed: int, epoch: int, position: int) -> Run:
        visit, run = self._visit, self._run_at(epoch, position)
        if visit is None or run is None or run.broken or visit.seed != seed:
            # A copy of the loader, or a retry after an error, is checked like any resume.
            run = self._begin(seed, epoch, position)
        run.skip_to(position)
        return run

    def handed(self, step: Step) -> None:
        assert self._visit is not None and self._visit.run is not None
        self._visit.run.release(step.start)  # The cursor may yet stay at the step's start.
        self._handed = step

    def forget(self, sought: bool) -> None:
        visit, self._looked = self._visit, None
        # What has been read of an iterator, as by verify(), cannot be read from it again.
        unread = isinstance(self.sampler.top, Iterator) and not self._handed.stop
        if visit is not None and (not unread if visit.run else sought):
            self._visit = visit._replace(over=True)

    def look(self, seed: int, epoch: int) -> Run:
        if self._looked is None or self._looked[:2] != (seed, epoch):
            self._looked = (seed, epoch, self._run_copy(seed, epoch))
        return self._looked[2]

    def save(self, place: Place) -> Any:
        while True:
            visit = self._visit
            record = self._record(visit.seed if visit else 0, place.epoch, place.position)
            if visit is self._visit:  # Else another thread has set the sampler going meanwhile.
                return record._replace(length=self.length()).encode()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        record, sampler, length = decode_record(saved), self.sampler, self.length()
        epoch, position = state.place[:2]
        if own and None not in (length, record.length) and length != record.length:
            raise StateError(
                f"The saved {sampler.name} gave {record.length} samples an epoch, and this one "
                f"gives {length}. Build it as in the saved run. {START_OVER}"
            )
        if length is not None and position > length:
            raise damaged(f"position {position} is not inside an epoch of {length}")
        if not own:
            if sampler.stateful is not None or sampler.generators:
                raise StateError(
                    f"This state comes from another rank or world size, and {sampler.name} splits "
                    "the data itself and has a state of its own, which may differ by rank. Save "
                    "and load each rank's own state, or let the loader split the data."
                )
            record = record._replace(through=None)  # The rank that saved it does the checking.
        resume.load(sampler, record)
        origin = self._generators.get(0, sampler.get_generators())
        self._generators = {0: origin, epoch: record.generators}
        self._given = {record.epoch: record.through} if record.through else {}
        self._looked, self._handed = None, Step(0, 0, False)
        ends = self._ends(state.seed, epoch)
        self._visit = _Visit(state.seed, epoch, record, ends, loaded=sampler.get_state())

    def appended(self, state: State) -> State:
        def unmeasured(saved: Any) -> Any:
            """Over more rows, the sampler can repeat neither its length nor an earlier epoch."""
            return decode_record(saved)._replace(length=None, through=None).encode()

        ranks = [
            {**entry, "sampler": unmeasured(entry["sampler"])} if "sampler" in entry else entry
            for entry in state.ranks
        ]
        extra = state.extra and unmeasured(state.extra)
        return super().appended(state)._replace(extra=extra, ranks=tuple(ranks))

    def _run_at(self, epoch: int, position: int) -> Run | None:
        visit = self._visit
        if visit is None or visit.run is None or visit.over or visit.epoch != epoch:
            return None
        return visit.run if position >= visit.run.first else None

    def _record(self, seed: int, epoch: int, position: int) -> Record:
        """How a sampler gets to this place. The sampler is asked only where it stands still."""
        visit, generators = self._visit, self._generators_at(seed, epoch)
        if position and (run := self._run_at(epoch, position)):
            pull = run.pull_at(position)
            if pull.state is None:
                return Record(epoch, generators, run.start, run.prefix(position))
            return Record(epoch, generators, run.start, pull.stop, pull.start, pull.state)
        if visit is None or visit.epoch != epoch:
            start = self._state_after(visit)
        elif visit.run is not None or visit.over:
            start = visit.record.start
        else:
            may_be_changed = visit.loaded is not None and not visit.record.is_inside(epoch)
            start = self.sampler.get_state() if may_be_changed else visit.loaded
            if start == visit.loaded:
                return visit.record
        known = self.sampler.trusted or generators or start is not None
        through = None if known else self._handed_in(epoch - 1)
        return Record(max(epoch - 1, 0), generators, start, through)

    def _begin(self, seed: int, epoch: int, position: int) -> Run:
        sampler, old, record = self.sampler, self._visit, self._record(seed, epoch, position)
        midway = record.is_inside(epoch)
        restored = old is not None and old.run is None and old.epoch == epoch and not old.over
        if not (midway or restored):
            record = record._replace(through=None)  # This very sampler has just given it.
        if old is not None and (given := self._handed_in(old.epoch)):
            _remember(self._given, old.epoch, given)
        self._generators.setdefault(0, sampler.get_generators())
        _remember(self._generators, epoch, record.generators)
        # Loading may have effects of its own, such as an offset for the next pass.
        if old is not None and old.run is None:
            has_start = restored and old.loaded is not None
        else:
            has_start = sampler.get_state() == record.start
        self._visit = visit = _Visit(seed, epoch, record, False)
        if midway:
            run = resume.resume(sampler, seed, position, record)
        else:
            sampler.set_state(None if has_start else record.start)
            run = resume.start(sampler, seed, epoch, record)
        self._handed = Step(position, position, False)
        self._visit = visit._replace(run=run, ends=self._ends(seed, epoch))
        return run

    def _ends(self, seed: int, epoch: int) -> bool:
        remembers = self.sampler.stateful is not None or self.sampler.generators
        return bool(remembers) and self.sampler.ends(seed, epoch)

    def _handed_in(self, epoch: int) -> Prefix | None:
        visit, handed = self._visit, self._handed.stop
        if visit is not None and visit.run is not None and visit.epoch == epoch and handed:
            return visit.run.prefix(handed)
        return self._given.get(epoch)

    def _state_after(self, visit: _Visit | None) -> Any:
        """The sampler's own state for another epoch, however far `visit` was read ahead."""
        sampler = self.sampler
        if visit is None or sampler.stateful is None:
            return sampler.get_state()
        run, record = visit.run, visit.record
        if run is None:
            start, left = record.start, record.is_inside(visit.epoch)
        else:
            start, left = run.start, not (run.exhausted and (visit.ends or self._handed.last))
        if left and visit.ends and start is not None:
            twin = sampler.copy()
            Run(twin, visit.seed, visit.epoch, start).skip_to()
            return twin.get_state()
        if left and run is not None and (state := run.pull_at(self._handed.stop).state) is not None:
            return state  # It may be endless, so it goes on after the last batch handed over.
        return sampler.get_state()

    def _generators_at(self, seed: int, epoch: int) -> Any:
        """The states that the sampler's generators have, or will have, at an epoch's start."""
        sampler, visit, starts = self.sampler, self._visit, dict(self._generators)
        if epoch in starts:
            return starts[epoch]
        if not sampler.generators or (epoch == 0 and not starts):
            return sampler.get_generators()
        if visit is not None and visit.run is not None and epoch == visit.epoch + 1:
            # How far a pass left early was read ahead must not decide the next epoch's order.
            now = sampler.get_generators()
            if (visit.run.exhausted and visit.ends) or _seeds(now) != _seeds(starts[visit.epoch]):
                return now
        twin, known = sampler.copy(), max((n for n in starts if n < epoch), default=None)
        if known is not None:
            twin.set_generators(starts[known])
        for number in range(known or 0, epoch):
            if twin.ends(seed, number):
                Run(twin, seed, number).skip_to()
            else:
                for generator in twin.generators:
                    generator.manual_seed(derive_key(generator.initial_seed(), "next epoch"))
        return twin.get_generators()

    def _run_copy(self, seed: int, epoch: int) -> Run:
        twin, record = self.sampler.copy(), self._record(seed, epoch, 0)

        def fresh_run() -> Run:
            twin.set_state(record.start)
            run = resume.start(twin, seed, epoch, record._replace(through=None))
            run.in_bulk = True
            return run

        if twin.trusted:
            return fresh_run()
        # Either it must give what it is known to have given, or the same twice running.
        prefix = self._handed_in(epoch) or (run := fresh_run()).prefix(run.reach(_PROBE))
        if not (run := fresh_run()).repeats(prefix, keep_from=0):
            raise ValueError(
                f"{twin.name} gives another order when epoch {epoch} is run again, so its steps "
                f"cannot be looked up. {resume.REPEATABLE} Or log loader.last_batch."
            )
        return run


def _seeds(states: Any) -> list[int]:
    return [torch.Generator().set_state(state).initial_seed() for state in from_plain(states)]


def _remember(by_epoch: dict[int, Any], epoch: int, value: Any) -> None:
    by_epoch[epoch] = value
    if len(by_epoch) > _KEPT_EPOCHS:
        # The first is kept, to wind forward from.
        del by_epoch[min(number for number in sorted(by_epoch)[1:] if number != epoch)]
