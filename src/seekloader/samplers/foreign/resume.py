"""Bringing a foreign sampler to the place that a record describes, and checking that it is."""

import warnings

from seekloader.core.errors import DataWarning, StateError
from seekloader.plain import from_plain
from seekloader.samplers.foreign.record import Record
from seekloader.samplers.foreign.run import Run
from seekloader.samplers.foreign.sampler import ForeignSampler
from seekloader.samplers.inherited import checked_generator

REPEATABLE = (
    "Make it depend only on set_epoch() and the global random generators, or give it state_dict() "
    "and load_state_dict()."
)


def load(sampler: ForeignSampler, record: Record) -> None:
    """Give the sampler its saved state back; or raise `StateError`, and change nothing."""
    if len(record.generators) != len(sampler.generators):
        raise StateError(
            f"The saved {sampler.name} had {len(record.generators)} generator(s) of its own, and "
            f"this one has {len(sampler.generators)}. Build it as in the saved run."
        )
    for state in from_plain(record.generators):
        checked_generator(state)
    before = sampler.get_state()
    try:
        sampler.set_state(record.start if record.own is None else record.own)
    except Exception as error:
        sampler.set_state(before)
        raise StateError(f"{sampler.name} refused its saved state: {error!r}") from error


def start(sampler: ForeignSampler, seed: int, epoch: int, record: Record) -> Run:
    """Run an epoch from its start. The sampler has the record's own state already."""
    if record.through is not None:
        earlier = Run(sampler, seed, record.epoch)
        if not earlier.repeats(record.through):
            warnings.warn(
                f"{sampler.name} does not repeat epoch {record.epoch} of the saved run. No sample "
                "is lost, but later epochs may come in another order than in an unbroken run. "
                + REPEATABLE,
                DataWarning,
                stacklevel=2,
            )
        elif sampler.ends(seed, record.epoch):
            earlier.skip_to()
    sampler.set_generators(record.generators)
    run = Run(sampler, seed, epoch)
    if record.start is not None and not run.reach(1):
        run = Run(sampler, seed, epoch)  # Its state said "at the end of an epoch".
    return run


def resume(sampler: ForeignSampler, seed: int, position: int, record: Record) -> Run:
    """Go on in mid-epoch: from the sampler's own state if that holds the place, else by replay."""
    assert record.through is not None
    has_own = record.base is not None and record.base.position <= position
    ways = [(record.own, record.base)] * has_own + [(record.start, None), (None, None)]
    for state, base in ways:
        sampler.set_generators(record.generators)
        run = Run(sampler, seed, record.epoch, state, base)
        if run.repeats(record.through, position):
            run.start = record.start
            return run
        if base is None and run.pulled:  # Else `start` said "at the end of an epoch".
            break
    raise StateError(
        f"{sampler.name} does not give the indices that it gave in epoch {record.epoch} of the "
        "saved run (the checksum of the replay differs), so going on would repeat some samples "
        f"and lose others. Build it as it was then. {REPEATABLE} To start the epoch over, call "
        f"loader.seek({record.epoch})."
    )
