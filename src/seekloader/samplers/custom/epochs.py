"""What a sampler is given for each of the loader's epochs: a number, the loop's call, or nothing.

The loader counts its epochs from 0. Until the program names one, its first pass takes the sampler
as it is, as torch's does, and later passes count on from the epoch that the sampler stood at.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT
from seekloader.objects.plain import from_plain, to_plain
from seekloader.samplers.custom.relay import Assignments, assignments_of, epoch_of, has_set_epoch
from seekloader.samplers.native import NativeSampler
from seekloader.validate import read_int


class Call(NamedTuple):
    """A call of `set_epoch`, on the sampler at that place in the chain."""

    sampler: int
    arguments: tuple[Any, dict[str, Any]] | None = None
    """None for the epoch's number alone."""


class Assignment(NamedTuple):
    """An epoch that the program has put into an attribute of a sampler of the chain."""

    sampler: int
    attribute: str
    epoch: int


class EpochSetup(NamedTuple):
    """How a chain of samplers is brought to one of the loader's epochs."""

    shift: int = 0
    """How far their epoch is ahead of the loader's."""
    assigned: tuple[Assignment, ...] = ()
    calls: tuple[Call, ...] | None = None
    """None for the loader's own: to every `set_epoch`, unless something is assigned."""

    def number(self, epoch: int) -> int:
        """The samplers' epoch in the loader's `epoch`."""
        return self.assigned[0].epoch if self.assigned else epoch + self.shift

    def apply(self, chain: list[Any], epoch: int) -> None:
        if self.calls is None and not self.assigned:
            tell_epoch(chain, epoch + self.shift)
        for sampler, arguments in self.calls or ():
            if arguments is None:
                _give(chain[sampler], epoch + self.shift)
            else:
                chain[sampler].set_epoch(*arguments[0], **arguments[1])
        for sampler, name, value in self.assigned:
            setattr(chain[sampler], name, value)

    @property
    def can_be_saved(self) -> bool:
        return self.calls is None or "calls" in self.encode()

    def encode(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"shift": self.shift, "assigned": [*map(list, self.assigned)]}
        saved = {name: value for name, value in saved.items() if value}
        if self.calls is not None:
            with suppress(TypeError):  # The resumed loop will have to make such a call again.
                saved["calls"] = [[sampler, to_plain(given)] for sampler, given in self.calls]
        return saved

    @classmethod
    def decode(cls, saved: Any, samplers: int) -> "EpochSetup":
        """For a chain of so many `samplers`. Call it inside `validate.reading`."""
        place = partial(read_int, "the number of a sampler", high=samplers - 1)
        number = partial(read_int, "the sampler's epoch", low=-MAX_COUNT)
        triples = saved.get("assigned", ())
        assigned = [Assignment(place(at), str(name), number(n)) for at, name, n in triples]
        if (calls := saved.get("calls")) is not None:
            pairs = ((place(at), from_plain(given)) for at, given in calls)
            calls = tuple(Call(at, it and (tuple(it[0]), dict(it[1]))) for at, it in pairs)
        return cls(number(saved.get("shift", 0)), tuple(assigned), calls)


def tell_epoch(chain: list[Any], epoch: int) -> None:
    """Call every `set_epoch`, outermost last, since a wrapper may pass on another number."""
    for sampler in filter(has_set_epoch, reversed(chain)):
        _give(sampler, epoch)


def _give(sampler: Any, epoch: int) -> None:
    """One that needs more than the epoch is left to the program, as in torch."""
    try:
        signature = inspect.signature(sampler.set_epoch)
    except (TypeError, ValueError):
        sampler.set_epoch(epoch)
        return
    for args, kwargs in (((epoch,), {}), *(((), {n: epoch}) for n in [*signature.parameters][:1])):
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        sampler.set_epoch(*args, **kwargs)
        return


class SamplerEpochs:
    """One loader's count of its samplers' epochs.

    `stores` gives, for a place in the chain, the attributes in which that sampler keeps its epoch.
    """

    def __init__(
        self, chain: list[Any], stores: Callable[[int], Collection[str]] | None = None
    ) -> None:
        self.chain, self._stores = chain, stores
        self._can_tell = any(map(has_set_epoch, chain))
        self._watched: dict[int, Assignments] = {
            number: Assignments(sampler)
            for number, sampler in enumerate(chain)
            if not isinstance(sampler, NativeSampler)
            and (has_set_epoch(sampler) or hasattr(sampler, "epoch"))
        }
        epochs = (epoch_of(chain[number]) for number in self._watched)
        self._shift = next((epoch for epoch in epochs if epoch is not None), 0)
        self._assigned: dict[tuple[int, str], int] = {}
        self._epoch: int | None = None  # that `_assigned` is of
        # An `epoch` of None shows that it has never been given one.
        self._is_fresh = all(getattr(chain[n], "epoch", 0) is not None for n in self._watched)

    def share(self, fresh: bool = False) -> None:
        """Join the other loaders around these samplers. A `fresh` one takes them as they are."""
        for number, own in self._watched.items():
            self._watched[number] = shared = assignments_of(self.chain[number], own)
            if fresh:
                shared.clear()

    def hold(self) -> None:
        """Where no `set_epoch` can bring an epoch back, each pass's `epoch` is put on record."""
        if not self._can_tell:
            held = {number: watched.held() for number, watched in self._watched.items()}
            self._assigned = {
                (n, "epoch"): own["epoch"] for n, own in held.items() if "epoch" in own
            }

    def take_over(self, original: "SamplerEpochs") -> None:
        """For a copy of the samplers."""
        self._shift, self._is_fresh = original._shift, original._is_fresh
        self._assigned, self._epoch = dict(original._assigned), original._epoch
        for number, watched in original._watched.items():
            if number in self._watched:
                self._watched[number].expect(watched.pending())

    def run_own(self, code: Callable[..., Any], *args: Any) -> Any:
        """Run the samplers' own code. What that assigns is not the program's word."""
        for watched in self._watched.values():
            code = partial(watched.run_own, code)
        return code(*args)

    def upcoming(self, epoch: int) -> EpochSetup:
        """For a pass over `epoch` that began now."""
        assigned = dict(self._assigned)
        if epoch != self._epoch:  # The sampler may have counted on by itself.
            assigned = {key: int(getattr(self.chain[key[0]], key[1])) for key in assigned}
        counts_on = self._can_tell and not assigned
        assigned |= {
            key: value
            for key, value in self._pending().items()
            if not (counts_on and value == epoch + self._shift)
        }
        as_it_is = self._can_tell and self._is_fresh and not epoch
        return EpochSetup(self._shift, _listed(assigned), () if as_it_is else None)

    def settled(self) -> EpochSetup:
        """Like `upcoming`, without what the program has assigned since a pass last began."""
        return EpochSetup(self._shift, _listed(self._assigned))

    @property
    def is_known(self) -> bool:
        """Whether `current` is the samplers' number, and not just the loader's."""
        return self._can_tell or bool(self._assigned)

    def current(self, epoch: int) -> int:
        return self.settled().number(epoch)

    def follow(self, epoch: int, setup: EpochSetup) -> None:
        """Go on from a pass that begins, or from a state."""
        self._shift, self._epoch, self._is_fresh = setup.shift, epoch, setup.calls == ()
        self._assigned = {(sampler, name): value for sampler, name, value in setup.assigned}
        self._write(self._assigned)

    def named(self, epoch: int) -> None:
        """The program has named the coming epoch. It is that of all that have a `set_epoch`."""
        assigned = self._assigned | self._pending()
        superseded = [key for key in assigned if has_set_epoch(self.chain[key[0]])]
        self._assigned = {key: value for key, value in assigned.items() if key not in superseded}
        self._shift, self._epoch, self._is_fresh = 0, None, False
        # The number is written at once, so that a later assignment of the old one shows.
        self._write(dict.fromkeys(superseded, epoch))

    def _write(self, values: dict[tuple[int, str], int]) -> None:
        for (sampler, name), value in values.items():
            setattr(self.chain[sampler], name, value)
        for watched in self._watched.values():
            watched.clear()

    def _pending(self) -> dict[tuple[int, str], int]:
        return {
            (number, name): value
            for number, watched in self._watched.items()
            for name, value in watched.pending().items()
            if name == "epoch" or (self._stores is not None and name in self._stores(number))
        }


def _listed(assigned: dict[tuple[int, str], int]) -> tuple[Assignment, ...]:
    return tuple(Assignment(*key, epoch) for key, epoch in sorted(assigned.items()))
