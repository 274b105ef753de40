"""Bringing a dataset to a reader's state: by its own state if that is exact, or by replay."""

import logging
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from functools import reduce

from torch.utils.data import get_worker_info

from seekloader.errors import StateError
from seekloader.objects.values import same
from seekloader.sources.fingerprints import Fingerprint, without_floats
from seekloader.streams.chunks import ChunkIterator
from seekloader.streams.hugging_face import holds_stream_state
from seekloader.streams.state import DatasetState, ReaderState
from seekloader.streams.traits import StreamTraits
from seekloader.workers.reader import ReadContext

logger = logging.getLogger("seekloader")

_FIRST_REPORT, _LATER_REPORTS = 2.0, 15.0  # seconds
_IN_HAND = 1000  # chunks

Warnings = list[tuple[str, str]]
"""Causes and messages."""


class ReplayLog:
    """Shows that a long replay is getting on: in the log, and to whoever watches for a timeout."""

    def __init__(self, name: str, context: ReadContext) -> None:
        info = get_worker_info()
        self._name, self._context = f"{name} in worker {info.id}" if info else name, context
        self._started = time.monotonic()
        self._next = self._started + _FIRST_REPORT

    def __call__(self, done: int, total: int | None = None) -> None:
        self._context.heartbeat()
        if (now := time.monotonic()) >= self._next:
            self._next = now + _LATER_REPORTS
            where = (
                f"{done:,} of {total:,} batches" if total else f"{done:,} batches of a past epoch"
            )
            logger.warning(
                "Resuming %s by replay: %s, after %.0f s. A seekloader.ShardedStream needs none.",
                *(self._name, where, now - self._started),
            )


def drain(chunks: ChunkIterator, log: ReplayLog) -> None:
    while chunks.error is None and chunks.read():
        log(chunks.count)


def by_state(
    new_chunks: Callable[[], ChunkIterator],
    traits: StreamTraits,
    state: ReaderState,
    warnings: Warnings,
) -> ChunkIterator | None:
    """An iterator at `state`, if the dataset's own state leads to the batches that came next."""
    if state.saved is None or not state.chunks or all(found.blind for found in state.ahead):
        return None
    name, full = traits.name, state.full_print
    full = full if full is not None and full.number == state.chunks + 1 else None

    def attempt(lag: int) -> tuple[ChunkIterator, tuple[Fingerprint, ...]]:
        chunks = new_chunks()
        try:
            chunks.start(state.saved).pass_over(lag)
            chunks.watching = chunks.options.rng == "batch" and not (lag or traits.repeatable)
            for _ in range(state.chunks - chunks.count):
                chunks.read()
        except Exception as error:
            chunks.error = error
        chunks.fill()
        return chunks, chunks.fingerprints_ahead()[: len(state.ahead)]

    def doubt() -> str | None:
        chunks = attempt(0)[0]
        with suppress(Exception):  # It may first give what it had in hand, such as a long document.
            while chunks.nested.is_untouched and chunks.count < state.chunks + _IN_HAND:
                if not chunks.read():
                    break
        return chunks.nested.doubt()

    if not traits.repeatable and holds_stream_state(state.saved.pickled) and (why := doubt()):
        text = (
            f"The state of {name} holds that of a Hugging Face stream, which {why}. So it is "
            "replayed, which takes longer the later the place."
        )
        warnings.append(("replay", text))
        return None

    # A generator that counts after its `yield` has a state that lags by one sample.
    tried = []
    for lag in (0, 1, 0):
        chunks, found = attempt(lag)
        # A worker may not have kept the rows. The thin fingerprint then has to do.
        seen = full and found and chunks.full_print_of(full.number, found[0])
        if found == state.ahead and (not seen or seen == full):
            rows = chunks.head
            is_in_run = state.full_print is not None or (len(rows) > 1 and rows[0] == rows[1])
            if is_in_run and not (lag or traits.repeatable):
                # In a run of equal rows, one row earlier looks the same. A replay counts them.
                if may_lag(new_chunks(), state.saved) and attempt(1)[1] == state.ahead:
                    return None
                chunks = attempt(0)[0]
            if chunks.drawn is None:
                return chunks
            if not _draws_as_it_starts(new_chunks, state.saved):
                return attempt(lag)[0]
            text = (
                f"{name} draws random numbers whenever it starts, such as an order of files, and "
                "a resume would draw others, so it is replayed, which takes longer the later the "
                "place. Keep what was drawn in its state_dict(), and do not draw it again."
            )
            warnings.append(("replay", text))
            return None
        failure = chunks.error
        tried.append(found)
        chunks.close()
        if failure is not None and not found:
            text = f"{name} failed on its saved state ({failure!r}), so it is replayed."
            warnings.append(("replay", text))
            return None
    if tried[0] == tried[2]:
        text = (
            f"The saved state of {name} does not lead to the batch that came next in the saved "
            "run, so it is replayed, which takes longer the later the place. A state_dict() must "
            "hold all that later samples depend on, buffers and random generators included."
        )
        warnings.append(("replay", text))
        return None
    # The same state gives other samples each time, so only what does repeat can be compared.
    lag = 0
    if without_floats(tried[0]) == without_floats(tried[2]):
        expected = without_floats(state.ahead)
        if expected not in map(without_floats, tried):
            return None
        lag = int(without_floats(tried[0]) != expected)
    text = (
        f"{name} gives other values each time from the same state, so the resume relies on its "
        "load_state_dict() and cannot be checked in full. Have it draw from the global random "
        "generators, or put its own into its state."
    )
    warnings.append(("noise", text))
    return attempt(lag)[0]


def may_lag(chunks: ChunkIterator, saved: DatasetState) -> bool:
    """Whether giving one sample leaves the state as it was loaded."""
    chunks.start(saved).pass_over(1)
    after = chunks.snapshot()
    return after is None or same(pickle.loads(after.pickled), pickle.loads(saved.pickled))


def _draws_as_it_starts(new_chunks: Callable[[], ChunkIterator], saved: DatasetState) -> bool:
    """Whether a batch takes other draws when a new iterator reads it than when an old one does.

    A generator's first lines run with its first batch, and so under another seed after a resume.
    The next samples can then be right by chance, and later ones wrong.
    """
    old = new_chunks().start(saved)
    try:
        old.read()
        between, old.watching = old.snapshot(), True
        if between is None or not old.read():
            return False
        new = new_chunks().start(between)
        new.watching = True
        new.read()
    except Exception:  # A row that cannot be read raises in its turn.
        return False
    return new.drawn != old.drawn


def by_replay(
    begin: Callable[[int], ChunkIterator],
    state: ReaderState,
    log: ReplayLog,
    warnings: Warnings,
) -> tuple[ChunkIterator, ReaderState]:
    """`begin(attempt)` starts a pass. A dataset may count its passes, so we try a few.

    Returns it at `state`, and that state with the fingerprints to go on from.
    """
    carryover, name, epoch = state.carryover, "", 0
    for attempt in range(carryover.passes + 1):
        chunks = begin(attempt)
        name, epoch = chunks.traits.name, chunks.spec.epoch
        opening = chunks.fill(state.chunks).front()
        if (pasts := _replay(chunks, state, log)) is not None:
            past, unmasked = pasts
            found = (past, *chunks.fingerprints_ahead()[: len(state.ahead)])
            expected = (state.past, *state.ahead)[: len(found)]
            if found == expected:
                return chunks, state
            if (unmasked, *chunks.as_unmasked(*chunks.ahead))[: len(found)] == expected:
                return chunks, state._replace(opening=opening, past=past, ahead=found[1:])
            if state.has_identifiers and without_floats(found) == without_floats(expected):
                text = (
                    f"{name} gives the integers and text of the saved run again, but other floats. "
                    "They are taken for the same rows, with noise that is not seeded."
                )
                warnings.append(("noise", text))
                return chunks, state
        if attempt == carryover.passes or chunks.stateful:
            chunks.close()
            break
        if carryover.drained:
            drain(chunks, log)
        chunks.close()
    raise StateError(
        f"{name} does not give the samples that it gave in epoch {epoch} of the saved run, so "
        "going on could repeat some and lose others. Build it over the same data and seeds as "
        "then, and let it depend only on set_epoch() and the global random generators, or give it "
        "an exact state_dict() and load_state_dict(). To go on unchecked, call "
        f"loader.seek(loader.epoch, loader.position). To start the epoch over, call "
        f"loader.seek({epoch})."
    )


def _replay(
    chunks: ChunkIterator, state: ReaderState, log: ReplayLog
) -> tuple[Fingerprint, Fingerprint] | None:
    """The fingerprint of the chunks up to `state`, and their unmasked one.

    None once they are plainly other ones.
    """
    past = unmasked = Fingerprint()
    front = chunks.front()
    earlier = reduce(Fingerprint.then, chunks.as_unmasked(*chunks.ahead), Fingerprint())
    alike = state.opening in (front, earlier) or (
        state.has_identifiers and front.discrete == state.opening.discrete
    )
    if front.rows == state.opening.rows and not alike:
        return None
    while chunks.ahead and chunks.ahead[0].number <= state.chunks:
        chunk = chunks.pop(state.chunks)
        past, unmasked = past.then(chunk.fingerprint), unmasked.then(*chunks.as_unmasked(chunk))
        log(chunk.number, state.chunks)
    if chunks.error is not None and past.rows < state.past.rows:
        raise chunks.error
    return past, unmasked
