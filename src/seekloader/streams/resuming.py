"""Bringing a new iterator to a mark: by the dataset's own state if it is exact, or by replay."""

import logging
import pickle
import time
from collections.abc import Callable
from contextlib import suppress

from seekloader.errors import StateError
from seekloader.objects.values import same
from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.chunks import ChunkIterator
from seekloader.streams.forwarded import holds_stream_state
from seekloader.streams.state import DatasetState, ReaderState
from seekloader.streams.traits import StreamTraits

logger = logging.getLogger("seekloader")

_FIRST_REPORT, _LATER_REPORTS = 2.0, 15.0  # seconds
_IN_HAND = 1000  # batches

Warnings = list[tuple[str, str]]
"""Causes and messages."""


class ReplayLog:
    """Shows that a long replay is getting on: in the log, and to whoever watches for a timeout."""

    def __init__(self, name: str, beat: Callable[[], None]) -> None:
        self._name, self._beat = name, beat
        self._started = time.monotonic()
        self._next = self._started + _FIRST_REPORT

    def __call__(self, done: int, total: int | None) -> None:
        self._beat()
        if (now := time.monotonic()) >= self._next:
            self._next = now + _LATER_REPORTS
            where = (
                f"{done:,} of {total:,} batches" if total else f"{done:,} batches of a past epoch"
            )
            logger.warning(
                "Resuming %s by replay: %s, after %.0f s. A seekloader.ShardedStream needs none.",
                *(self._name, where, now - self._started),
            )


def drain(chunks: ChunkIterator, pulse: ReplayLog) -> None:
    while chunks.error is None and chunks.read():
        pulse(chunks.count, None)


def by_state(
    new_chunks: Callable[[], ChunkIterator], kind: StreamTraits, mark: ReaderState, notes: Warnings
) -> ChunkIterator | None:
    """An iterator at the mark, if the dataset's own state leads to the batches that came next."""
    if mark.own is None or all(found.blind for found in mark.ahead):
        return None
    name = kind.name

    def attempt(lag: int) -> tuple[ChunkIterator, tuple[Fingerprint, ...]]:
        chunks = new_chunks()
        try:
            chunks.start(mark.own).pass_over(lag)
            chunks.watching = chunks.options.rng == "batch" and not (lag or kind.repeatable)
            for _ in range(mark.batches - chunks.count):
                chunks.read()
        except Exception as error:
            chunks.error = error
        chunks.next_rows = []
        chunks.fill()
        return chunks, chunks.fingerprints_ahead()[: len(mark.ahead)]

    def doubt() -> str | None:
        chunks = attempt(0)[0]
        with suppress(Exception):  # It may first give what it had in hand, such as a long document.
            while chunks.nested.is_untouched and chunks.count < mark.batches + _IN_HAND:
                if not chunks.read():
                    break
        return chunks.nested.doubt()

    if not kind.repeatable and holds_stream_state(mark.own.states) and (why := doubt()):
        text = (
            f"The state of {name} holds that of a Hugging Face stream, which {why}. So it is "
            "replayed, which takes longer the later the place."
        )
        notes.append(("replay", text))
        return None

    # A generator that counts after its `yield` has a state that lags by one sample.
    tried = []
    for lag in (0, 1, 0):
        chunks, found = attempt(lag)
        if found == mark.ahead:
            rows = chunks.next_rows or []
            if not (lag or kind.repeatable) and len(rows) == 2 and rows[0] == rows[1]:
                # In a run of equal rows, one row earlier looks the same. A replay counts them.
                if _may_lag(new_chunks(), mark.own) and attempt(1)[1] == mark.ahead:
                    return None
                chunks = attempt(0)[0]
            if chunks.drawn is None:
                return chunks
            if not _draws_as_it_starts(new_chunks, mark.own):
                return attempt(lag)[0]
            text = (
                f"{name} draws random numbers whenever it starts, such as an order of files, and "
                "a resume would draw others, so it is replayed, which takes longer the later the "
                "place. Keep what was drawn in its state_dict(), and do not draw it again."
            )
            notes.append(("replay", text))
            return None
        failure = chunks.error
        tried.append(found)
        chunks.close()
        if failure is not None and not found:
            text = f"{name} failed on its saved state ({failure!r}), so it is replayed."
            notes.append(("replay", text))
            return None
    if tried[0] == tried[2]:
        text = (
            f"The saved state of {name} does not lead to the batch that came next in the saved "
            "run, so it is replayed, which takes longer the later the place. A state_dict() must "
            "hold all that later samples depend on, buffers and random generators included."
        )
        notes.append(("replay", text))
        return None
    # The same state gives other samples each time, so only what does repeat can be compared.
    lag = 0
    if _discrete(tried[0]) == _discrete(tried[2]):
        expected = _discrete(mark.ahead)
        if expected not in map(_discrete, tried):
            return None
        lag = int(_discrete(tried[0]) != expected)
    text = (
        f"{name} gives other values each time from the same state, so the resume relies on its "
        "load_state_dict() and cannot be checked in full. Have it draw from the global random "
        "generators, or put its own into its state."
    )
    notes.append(("noise", text))
    return attempt(lag)[0]


def _may_lag(chunks: ChunkIterator, own: DatasetState) -> bool:
    """Whether giving one sample leaves the state as it was loaded."""
    chunks.start(own).pass_over(1)
    after = chunks.snapshot()
    return after is None or same(pickle.loads(after.states), pickle.loads(own.states))


def _draws_as_it_starts(new_chunks: Callable[[], ChunkIterator], own: DatasetState) -> bool:
    """Whether a batch takes other draws when a new iterator reads it than when an old one does.

    A generator's first lines run with its first batch, and so under another seed after a resume.
    The next samples can then be right by chance, and later ones wrong.
    """
    old = new_chunks().start(own)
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
    from_origin: Callable[[int], ChunkIterator],
    mark: ReaderState,
    pulse: ReplayLog,
    notes: Warnings,
) -> ChunkIterator:
    """`from_origin(attempt)` starts a pass. A dataset may count its passes, so we try a few."""
    origin, name, epoch = mark.origin, "", 0
    for attempt in range(origin.laps + 1):
        chunks = from_origin(attempt)
        name, epoch = chunks.kind.name, chunks.spec.epoch
        if (past := _replay(chunks, mark, pulse)) is not None:
            found = (past, *chunks.fingerprints_ahead()[: len(mark.ahead)])
            expected = (mark.past, *mark.ahead)[: len(found)]
            if found == expected:
                return chunks
            if mark.telling and _discrete(found) == _discrete(expected):
                text = (
                    f"{name} gives the integers and text of the saved run again, but other floats. "
                    "They are taken for the same rows, with noise that is not seeded."
                )
                notes.append(("noise", text))
                return chunks
        if attempt == origin.laps or chunks.stateful:
            chunks.close()
            break
        if origin.drained:
            drain(chunks, pulse)
        chunks.close()
    raise StateError(
        f"{name} does not give the samples that it gave in epoch {epoch} of the saved run, so "
        "going on could repeat some and lose others. Build it over the same data and seeds as "
        "then, and let it depend only on set_epoch() and the global random generators, or give it "
        "an exact state_dict() and load_state_dict(). To go on unchecked, call "
        f"loader.seek(loader.epoch, loader.position). To start the epoch over, call "
        f"loader.seek({epoch})."
    )


def _replay(chunks: ChunkIterator, mark: ReaderState, pulse: ReplayLog) -> Fingerprint | None:
    """The fingerprint of the batches up to the mark. None once they are plainly other ones."""
    past, front = Fingerprint(), chunks.fill(mark.batches).front()
    alike = front[:2] == mark.opening[:2] if mark.telling else front == mark.opening
    if front.rows == mark.opening.rows and not alike:
        return None
    while chunks.ahead and chunks.ahead[0].number <= mark.batches:
        chunk = chunks.pop(mark.batches)
        past = past.then(chunk.fingerprint)
        pulse(chunk.number, mark.batches)
    if chunks.error is not None and past.rows < mark.past.rows:
        raise chunks.error
    return past


def _discrete(prints: tuple[Fingerprint, ...]) -> list[tuple[int, int]]:
    return [found[:2] for found in prints]
