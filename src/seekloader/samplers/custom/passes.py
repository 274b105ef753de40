"""The passes that a sampler has made, for one that carries something from each to the next."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from seekloader.errors import whole_number
from seekloader.samplers.custom.numbering import Told, decode_told


class Pass(NamedTuple):
    """It stands for `repeats` alike, in epochs that follow each other."""

    epoch: int
    items: int | None = None
    """How many times the sampler yielded, if it was left before its end."""
    told: Told = Told()
    repeats: int = 1


Passes = tuple[Pass, ...]


def with_pass(passes: Passes, new: Pass) -> Passes:
    for last in passes[-1:]:
        if (last.epoch + last.repeats, last.items, last.told.encode()) == (
            *new[:2],
            new.told.encode(),
        ):
            return (*passes[:-1], last._replace(repeats=last.repeats + 1))
    return (*passes, new)


def each_of(passes: Passes) -> Iterator[Pass]:
    for epoch, items, told, repeats in passes:
        yield from (Pass(epoch + more, items, told) for more in range(repeats))


def latest_in(passes: Passes, epoch: int) -> Pass | None:
    found = (one for one in reversed(passes) if 0 <= epoch - one.epoch < one.repeats)
    return next((one._replace(epoch=epoch, repeats=1) for one in found), None)


def encode_passes(passes: Passes) -> list[Any]:
    return [[epoch, items, told.encode(), repeats] for epoch, items, told, repeats in passes]


def decode_passes(saved: Any, samplers: int) -> Passes:
    return tuple(
        Pass(
            whole_number("an epoch", epoch),
            None if items is None else whole_number("a count", items),
            decode_told(told, samplers),
            whole_number("a count", repeats, 1),
        )
        for epoch, items, told, repeats in saved
    )
