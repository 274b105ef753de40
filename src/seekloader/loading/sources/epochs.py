"""Telling a dataset which epoch it is, without undoing what the loop has told it."""

import copy
from contextlib import nullcontext
from inspect import getattr_static
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from seekloader.core.history import Place
from seekloader.loading.options import Options
from seekloader.loading.sources import hearing
from seekloader.rng import Borrowed
from seekloader.samplers.stored_epoch import stored_epoch

Shifts = tuple[int, ...]
"""For each of a dataset's `epoch_listeners`, how far its epoch is ahead of the loader's."""


def epoch_listeners(dataset: Any) -> list[Any]:
    """The datasets to call `set_epoch` on: this one, or else those that it wraps."""
    if callable(method := getattr(dataset, "set_epoch", None)):
        owner = getattr(method, "__self__", dataset)  # A wrapper may hand out its dataset's method.
        forwarded = not isinstance(owner, type) and getattr(owner, "set_epoch", None) == method
        return [owner if forwarded else dataset]
    return [found for part in _wrapped(dataset) for found in epoch_listeners(part)]


def knows_epoch(dataset: Any) -> bool:
    """Whether it, or one that it wraps, has a `set_epoch`, or an `epoch` for the loop to assign."""
    has_epoch = getattr_static(dataset, "epoch", None) is not None
    return has_epoch or bool(epoch_listeners(dataset)) or any(map(knows_epoch, _wrapped(dataset)))


def _wrapped(dataset: Any) -> list[Any]:
    if not isinstance(dataset, Dataset):
        return []
    inner = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    parts = inner.values() if isinstance(inner, dict) else inner
    return [p for p in parts if p is not dataset] if isinstance(inner, list | tuple | dict) else []


def tell_dataset(dataset: Any, epoch: int, shifts: Shifts = ()) -> None:
    for number, listener in enumerate(epoch_listeners(dataset)):
        if (own := _shifted(epoch, shifts, number)) >= 0:
            hearing.tell(listener, own)


def told_otherwise(listeners: list[Any], epoch: int, shifts: Shifts) -> bool:
    """Whether another loader over the same dataset has told it another epoch."""
    calls = map(hearing.latest_call, listeners)
    return any(
        call is not None and call.told not in (None, _shifted(epoch, shifts, number))
        for number, call in enumerate(calls)
    )


def _shifted(epoch: int, shifts: Shifts, number: int) -> int:
    """Below 0, the dataset is left as the program has set it."""
    return epoch + sum(shifts[number : number + 1])


def announce(options: Options, seed: int, epoch: int, shifts: Shifts) -> None:
    """Tell this process's copy of the dataset. Every copy gets the same random draws."""
    if epoch_listeners(options.dataset):
        with nullcontext() if options.rng is None else Borrowed():
            if options.rng is not None:
                options.seeder(seed, epoch, "set_epoch").seed(0)
            tell_dataset(options.dataset, epoch, shifts)


class _Followed(NamedTuple):
    """The call that a loader counts on from."""

    name: object = None
    epoch: int = 0
    shift: int = 0
    expected: bool = False
    """Whether the program has yet to repeat, as it starts up, this call of the saved run."""


class DatasetEpochs:
    """Once the loop has named a dataset's epoch, one loader counts on from that number."""

    def __init__(self, dataset: Any) -> None:
        self._listeners = epoch_listeners(dataset)
        for listener in self._listeners:
            hearing.listen(listener)
            if hearing.latest_call(listener) is None and (epoch := stored_epoch(listener)):
                hearing.note(listener, epoch)
        self._followed = tuple(
            _Followed(None if call is None or call.told is None else call.name)
            for call in self._latest_calls()
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for listener in self._listeners:
            hearing.listen(listener)

    def twin(self) -> "DatasetEpochs":
        """A copy that hears the same datasets."""
        return copy.copy(self)

    def shifts(self, epoch: int) -> Shifts:
        """For a pass over the loader's `epoch`. Empty if all are 0, so that equal ones compare."""
        found = []
        for followed, call in zip(self._followed, self._latest_calls(), strict=True):
            if call is not None and call.name not in (None, followed.name):
                repeated = followed.expected and call.epoch == followed.epoch
                shift = followed.shift if repeated else call.epoch - epoch
                followed = _Followed(call.name, call.epoch, shift)
            found.append(followed._replace(expected=False))
        self._followed = tuple(found)
        shifts = tuple(followed.shift for followed in found)
        return shifts if any(shifts) else ()

    def named(self) -> None:
        """The loader has been given an epoch. It replaces one that an earlier pass has had."""
        self._followed = tuple(_Followed(followed.name) for followed in self._followed)

    def save(self) -> list[list[int]] | None:
        """What a resume needs in order to count on."""
        saved = [[followed.epoch, followed.shift] for followed in self._followed]
        return saved if any(shift for _, shift in saved) else None

    def restore(self, saved: list[list[int]] | None, place: Place) -> None:
        """A script may give its dataset the run's first epoch before it knows that it resumes."""
        known = saved is not None and len(saved) == len(self._listeners)
        found = []
        for number, call in enumerate(self._latest_calls()):
            epoch, shift = saved[number] if saved and known else (0, 0)
            early = call and (call.epoch in (0, epoch) if known else 0 <= call.epoch <= place.epoch)
            name = call.name if call and early else self._followed[number].name
            # A loop that names every pass has not let the loader count past its latest call.
            counted_on = known and place.epoch + shift - (not place.position) > epoch
            found.append(_Followed(name, epoch, shift, counted_on))
        self._followed = tuple(found)

    def _latest_calls(self) -> list[hearing.Call | None]:
        return [*map(hearing.latest_call, self._listeners)]
