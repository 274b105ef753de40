"""Who gives a dataset its epoch: the loaders, until the program is seen to do it.

Nothing is put on the dataset or its class, so the program's calls cannot be caught, only their
effects. It takes three steps to see those:

1. A loader calls `set_epoch` with a stamped number, and finds where the dataset has put it.
2. It looks there whenever it gets or gives up control. What has changed in between, be it to an
   equal number with no stamp, is the program's doing.
3. Once the program has set the epoch, loaders leave the dataset alone, and a state records what the
   program has set.

Where that cannot settle who is meant to set the epoch, it raises.
"""

import inspect
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from seekloader.errors import StateError
from seekloader.objects.attributes import (
    EPOCH,
    MISSING,
    Seen,
    Survey,
    assign,
    changes,
    is_sampled,
    owns_epoch,
    see,
    stamped,
    survey,
    undoer,
)
from seekloader.objects.walk import Path
from seekloader.seeding.rng import Borrowed
from seekloader.state.history import Place
from seekloader.validate import reading

Values = dict[Path, Any]

_UNSET = (None, 0, -1)
_NUMBERS = (int, float)


class ProgramEpoch(NamedTuple):
    """What a state says of a dataset whose epoch the program sets. The fields are its keys."""

    values: Values
    """What the program has left where the dataset keeps its epoch."""
    is_epoch: bool
    """Whether that is the epoch itself, and not something made from it."""
    called: bool
    """Whether more has changed with it, which only a call brings back."""
    steady: bool
    """Whether it is what the running pass began with."""
    first: Any
    """The first epoch that the program set. A resumed one may set it again as it starts up."""
    sure: bool

    def encode(self) -> dict[str, Any]:
        return self._asdict() | {"values": [[list(path), v] for path, v in self.values.items()]}

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "ProgramEpoch":
        with reading("its record of the dataset's epoch"):
            values: dict[str, Any] = {"values": {tuple(path): v for path, v in saved["values"]}}
            return cls(**saved | values)


class _Resumed(NamedTuple):
    place: Place
    record: ProgramEpoch | None = None
    epoch: int = 0
    """The dataset's at `place`, if loaders give it."""
    again: Any = None
    """A number that the saved run has counted on from."""
    waits: bool = False
    """Whether only the program can bring the saved epoch back."""


class EpochWatch:
    """One for each dataset with a `set_epoch`, whatever the number of loaders over it."""

    def __init__(self, dataset: Any) -> None:
        self.can_tell = _takes_an_epoch_alone(dataset.set_epoch)
        self.told: int | None = None
        """By the latest loader."""
        self.calls = 0
        """How often loaders have told it."""
        self.already_at: int | None = None
        """The program has called `set_epoch` just as a loader would, so none need do it."""
        self.by_program = False
        self.sure = True
        """If not, a number was found that may be the program's, or only a starting value."""
        self.for_workers: Values = {}
        """Plain values that the program has changed, for workers that are older than that."""
        self.rebuilds = 0
        """How often it has changed more, so that such workers cannot follow."""
        self._left = survey(dataset)  # as a loader last left it
        named = self._left[EPOCH]
        is_number = named.kind in ("plain", "cell") and not isinstance(named.value, str)
        self._stores = {EPOCH} if is_number else set()  # where it keeps the epoch
        self._has_found_stores = False  # whether a call has shown that
        self._written: set[Path] = set()  # by `set_epoch`, if it keeps none
        self._gets_own_epoch = False  # from `set_epoch`, over its class's default
        self._is_blind = False  # to a write of the number that it holds
        self._pending: Values = {}  # what the program has set since the latest pass began
        self._record: ProgramEpoch | None = None
        self._resumed: _Resumed | None = None
        self._inside = self._has_begun = False
        self.pid = os.getpid()

    @property
    def _paths(self) -> set[Path]:
        """Those at which a call of the program's would show."""
        return self._stores or self._written

    # Between `enter` and `leave` a loader runs, so what changes is the dataset's own doing.

    def enter(self, dataset: Any) -> None:
        self._pending |= self._newly_set(dataset)
        self._inside = True

    def leave(self, dataset: Any) -> None:
        for path in self._paths:
            if see(dataset, path) != self._left.get(path, MISSING):
                self._stamp(dataset)
                self._left[path] = see(dataset, path)
        self._inside = False

    def end_pass(self, dataset: Any) -> None:
        if not self._stores:
            self._left = survey(dataset)

    def _newly_set(self, dataset: Any) -> Values:
        found = {}
        for path in () if self._inside else self._paths:
            if (seen := see(dataset, path)) != self._left.get(path, MISSING):
                found[path] = seen.value
        return found

    def tell(self, dataset: Any, epoch: int) -> None:
        if self._pending or self.by_program:  # The program has set it since the pass began.
            return
        before = self._left if self._has_found_stores else survey(dataset)
        self.calls += 1
        dataset.set_epoch(stamped(epoch))
        self._left, self.told, self.already_at = survey(dataset), epoch, None
        if not self._has_found_stores:
            self._written |= self._learn(before, self._left, epoch)
        if not self._stores and self._written:
            self._stamp(dataset)
            self._left = survey(dataset)
        self._is_blind = not any(seen.shows_writes for seen in self._at_stores(self._left))

    def tells_otherwise(self, epoch: int) -> bool:
        """Whether another loader has told the dataset another epoch."""
        return self.told not in (None, epoch) and not self.by_program

    def begin_pass(self, dataset: Any, epoch: int, checks: bool) -> None:
        """Settle who gives the dataset its epoch, in a pass for which the loader's is `epoch`."""
        self.pid, changed = os.getpid(), changes(self._left, survey(dataset))
        is_new, resumed = not (self._has_begun or self._resumed), self._resumed
        doubts = is_new and checks
        clashes = set() if self._pending else self._would_overwrite(dataset, epoch, changed, doubts)
        now = survey(dataset)
        given = self._pending or _values(now, changed & (self._stores or clashes))
        number = self._number(now, given)
        if resumed is not None and (given or resumed.record):
            self._resume(dataset, resumed, given, changed, checks)
        elif given:
            if checks and self._is_blind and not self.by_program:
                _need_none_undone(dataset, number, self.told)
            # A first 0 may be meant as a starting value, like that of a dataset that is left alone.
            self._leave_to_program(given, sure=not (is_new and number == 0))
        elif is_new and number not in (*_UNSET, epoch) and not self._is_stamped(now):
            self._leave_to_program(_values(now, self._stores), sure=False)
        elif is_new and clashes and number == epoch:
            self.already_at = epoch
        if self._record is not None and given:
            called = bool(changed - self._stores) or is_sampled(now)
            self._record = self._record._replace(called=called)
        if self.by_program or self.already_at is not None:
            self._note_for_workers(now, changed, given)
            self._stamp(dataset)
            now = survey(dataset)
        self._left, self._pending, self._resumed, self._has_begun = now, {}, None, True

    def _would_overwrite(
        self, dataset: Any, epoch: int, changed: set[Path], doubts: bool
    ) -> set[Path]:
        """Those of the program's changes that a call of the loader's would write over."""
        if not self.can_tell:
            return {path for path in changed if "epoch" in str(path[-1])}
        is_open = changed and not self._has_begun if self._stores else changed or doubts
        if self.by_program or not is_open:
            return set()
        before = survey(dataset)
        written, after = self._trial_call(dataset, epoch)
        cells = (path for path in changed if after.get(path, MISSING).kind == "cell")
        self._stores |= {path for path in cells if after[path].value == epoch}
        if doubts and not (self._stores or written & changed):
            _need_no_doubt(dataset, before, after)
        return written & changed

    def _note_for_workers(self, now: Survey, changed: set[Path], given: Values) -> None:
        """Note what workers that are running have missed."""
        kinds = {path: now[path].kind if path in now else "other" for path in changed}
        needs_call = not self.by_program or is_sampled(now)
        self.rebuilds += "other" in kinds.values() or (bool(changed) and needs_call)
        paths = (changed | given.keys() | self.for_workers.keys()) & now.keys()
        self.for_workers = {p: given.get(p, now[p].value) for p in paths if now[p].kind == "plain"}

    def _resume(
        self, dataset: Any, resumed: _Resumed, given: Values, changed: set[Path], checks: bool
    ) -> None:
        """The first pass after a load. A program that starts up may repeat an early call."""
        place, record, name = resumed.place, resumed.record, type(dataset).__name__
        number = self._number(self._left, given)
        if record is None:
            if number == resumed.epoch:
                by_call = changed - self._stores or not place.position
                self.already_at = resumed.epoch if by_call else None
            elif number is None or number not in (resumed.again, 0 if place.position else None):
                self._leave_to_program(given, sure=number != 0)
            return
        if checks and resumed.waits and not (given or changed):
            raise StateError(
                f"In the saved run the program gave {name} its epoch, in a way that the loader "
                "cannot repeat. Call its set_epoch before this pass as that run last did, or pass "
                "checks=False to go on with the dataset as it is."
            )
        differs = any(record.values.get(path, value) != value for path, value in given.items())
        if checks and differs and place.position and record.steady:
            raise StateError(
                f"This state is from the middle of a pass for which the program had left "
                f"{_shown(record.values)} in {name}, and now it has set {_shown(given)}, so the "
                "rest of the pass would be other data. Compute the dataset's epoch from "
                "loader.epoch, or pass checks=False if the change is meant."
            )
        if given:
            self._leave_to_program(given, sure=True)

    def _leave_to_program(self, given: Values, sure: bool) -> None:
        self._record, self.by_program, self.sure = self._recorded(given, sure), True, sure
        self._written |= given.keys()

    def _recorded(self, given: Values, sure: bool) -> ProgramEpoch:
        values = {path: value for path, value in given.items() if value is not None}
        first = self._number(self._left, given) if self.told is None else 0
        record = self._record or ProgramEpoch({}, bool(self._stores), True, True, first, sure)
        return record._replace(values=record.values | values, steady=True, sure=sure)

    def save(self, dataset: Any) -> ProgramEpoch | None:
        """It changes nothing, since any thread may save."""
        if given := self._pending | self._newly_set(dataset):
            return self._recorded(given, sure=True)._replace(steady=False)
        return self._record

    def restore_program(self, dataset: Any, record: ProgramEpoch, place: Place) -> None:
        """Bring back what the program had set, unless it has set something new before the load."""
        self._stores |= set(record.values) if record.is_epoch else set()
        self._written |= set(record.values)
        self.by_program, self.sure, self.already_at, self._record = True, record.sure, None, record
        is_new, self._pending = bool(self._pending) or not self._has_begun, {}
        now = survey(dataset)
        found = {path: see(dataset, path).value for path in record.values}
        number, waits = self._number(now, {}), False
        if not record.values:
            waits = not changes(self._left, now)
        elif found == record.values:
            pass
        elif is_new and number not in (*_UNSET, record.first):
            self._pending = found
        elif not record.called:
            if self.can_tell and EPOCH in self._stores and not owns_epoch(dataset):
                Borrowed().call(dataset.set_epoch, self._number(now, record.values))
            for path, value in record.values.items():
                if see(dataset, path).value != value:
                    assign(dataset, path, value)
        elif self.can_tell and record.is_epoch:
            Borrowed().call(dataset.set_epoch, self._number(now, record.values))
            waits = _values(survey(dataset), record.values) != record.values
        else:
            waits = True
        self._resumed, self.rebuilds = _Resumed(place, record, waits=waits), self.rebuilds + 1
        self._left = survey(dataset)
        self._settle(dataset)

    def restore_loader(self, dataset: Any, place: Place, epoch: int, again: int | None) -> None:
        """The saved run left the dataset to the loader, which is to tell it `epoch` next."""
        knows_where = self._has_found_stores or self._stampable(dataset) & self._stores
        if self.can_tell and not knows_where:
            self._trial_call(dataset, epoch)
        number = self._number(now := survey(dataset), {})
        early = number in (*_UNSET, epoch, again) or (type(number) is int and number <= place.epoch)
        is_new = self._pending or not (self._has_begun or self._is_stamped(now))
        self._pending = _values(now, self._stores) if is_new and not early else {}
        self.by_program, self.sure, self.already_at, self._record = False, True, None, None
        self._resumed, self.for_workers = _Resumed(place, None, epoch, again), {}
        self._settle(dataset)

    def _settle(self, dataset: Any) -> None:
        self._stamp(dataset)
        self.leave(dataset)

    def resurvey(self, dataset: Any) -> None:
        self._left = survey(dataset)

    def _number(self, now: Survey, given: Values) -> Any:
        """The epoch that the dataset holds, if it is known where."""
        known = _values(now, self._stores) | given
        paths = sorted(self._stores, key=lambda path: (path not in given, len(path), str(path)))
        return known.get(paths[0]) if paths else None

    def _at_stores(self, found: Survey) -> list[Seen]:
        return [found[path] for path in self._stores if path in found]

    def _is_stamped(self, now: Survey) -> bool:
        """As in a copy of a dataset that a loader has told."""
        return any(seen.is_stamped for seen in self._at_stores(now))

    def _stamp(self, dataset: Any) -> None:
        """Make it show if the program sets the number again that the dataset holds."""
        for path in self._stampable(dataset):
            if (seen := see(dataset, path)).is_stamped is False and seen.value >= 0:
                assign(dataset, path, stamped(seen.value))

    def _stampable(self, dataset: Any) -> set[Path]:
        """To assign to any other `epoch` would run the dataset's code, or hide its class's."""
        is_own = self._gets_own_epoch or owns_epoch(dataset)
        return self._paths if is_own else self._paths - {EPOCH}

    def _trial_call(self, dataset: Any, epoch: int) -> tuple[set[Path], Survey]:
        """What a call would write, and leave. It is made, and undone."""
        before, undo = survey(dataset), undoer(dataset)
        try:
            Borrowed().call(dataset.set_epoch, stamped(epoch))
            written = self._learn(before, after := survey(dataset), epoch)
            self._gets_own_epoch = owns_epoch(dataset)
            stood_at = self._number(before, {})
            if type(stood_at) is int and 0 <= stood_at != epoch and is_sampled(before):
                Borrowed().call(dataset.set_epoch, stood_at)  # for the parts that are not looked at
        finally:
            undo(changes(before, survey(dataset)))
        return written, after

    def _learn(self, before: Survey, after: Survey, epoch: int) -> set[Path]:
        """Note where a call has put `epoch`, and return all that it has written."""
        written = changes(before, after)
        for path in written & after.keys():
            seen = after[path]
            is_store = (seen.is_stamped or seen.kind == "cell") and seen.value == epoch
            if is_store and isinstance(path[-1], str):  # and not an entry of a log
                self._stores.add(path)
                self._has_found_stores = True
        return written


_watches: dict[int, EpochWatch] = {}  # by the dataset's id, since it may not be hashable


def watch_of(dataset: Any, copied: EpochWatch | None = None) -> EpochWatch:
    """A dataset's watch, which begins now if it has none."""
    if (watch := _watches.get(key := id(dataset))) is None:
        watch = copied or EpochWatch(dataset)
        with suppress(TypeError):  # The object cannot be followed.
            weakref.finalize(dataset, _watches.pop, key, None).atexit = False  # type: ignore[misc, unused-ignore]
            _watches[key] = watch
    return watch


def running_watch(dataset: Any) -> EpochWatch | None:
    """None for a copy of a dataset, such as a worker's."""
    watch = _watches.get(id(dataset))
    return watch if watch is not None and watch.pid == os.getpid() else None


def _takes_an_epoch_alone(method: Any) -> bool:
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:  # It is written in C.
        pass
    return True


def _values(found: Survey, paths: Iterable[Path]) -> Values:
    return {path: found[path].value if path in found else None for path in paths}


def _shown(values: Values) -> str:
    return ", ".join(f"{'.'.join(map(str, path))}={v!r}" for path, v in [*values.items()][:3])


def _need_no_doubt(dataset: Any, before: Survey, after: Survey) -> None:
    """For a dataset that keeps no epoch, so that a call before the loader was built is unseen."""
    for path, value in _values(before, before).items():
        is_set = len(path) == 1 and type(value) in _NUMBERS and value not in _UNSET
        if is_set and path in after and after[path].value != value:
            raise ValueError(
                f"{type(dataset).__name__}.set_epoch would change {path[0]} from {value!r} to "
                f"{after[path].value!r}, and the loader cannot tell whether that undoes a call "
                "that the program made before it built the loader. Have set_epoch keep its "
                "argument, as in self.epoch = epoch, or pass checks=False to have the loader "
                "give the dataset its epoch."
            )


def _need_none_undone(dataset: Any, number: Any, told: int | None) -> None:
    """For a dataset in which a write of the number that it holds does not show."""
    if type(number) is int and told is not None and number < told:
        raise ValueError(
            f"The program has set {type(dataset).__name__} back to epoch {number}, after the "
            f"loader had counted on to {told}. If the program sets one number for several "
            "passes, the loader could not see that, and has overruled it. Have set_epoch also keep "
            "its argument in a plain attribute, or pass checks=False if this is the first call."
        )
