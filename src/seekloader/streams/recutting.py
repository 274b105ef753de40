"""Batches of another size than the one that an epoch began with.

A reader goes on reading, seeding and fingerprinting in chunks of the first size until the epoch
ends, and cuts its batches from their rows. So its rows are those of a run that was never resized,
whatever had been read ahead, and a resume needs no list of the sizes that there have been.
"""

from collections import deque
from itertools import islice
from typing import Any

from seekloader.orders.dealing import Layout, RankSlice
from seekloader.streams.chunks import ChunkIterator, RawChunk
from seekloader.streams.collating import deal_rows
from seekloader.streams.resuming import ReplayLog
from seekloader.streams.state import ReaderState, RowCursor


class Recutter:
    """The rows that follow a reader's state, a step at a time."""

    def __init__(
        self, chunks: ChunkIterator, state: ReaderState, layout: Layout, log: ReplayLog
    ) -> None:
        self.cursor = state.row_cursor
        self._chunks, self._layout, self._size = (
            chunks,
            layout,
            layout.batch_size * layout.world_size,
        )
        self._state = state._replace(saved=None if state.chunks else chunks.first_saved)
        self._pending: deque[RawChunk] = deque()  # those with rows that are yet to be used
        self._rows: list[Any] = []  # of those, from the cursor on
        self._read = state.past.rows  # where `_pending` ends
        for chunk in list(chunks.recent):
            if chunk.number > state.chunks:
                self._add(chunk)
        while self._read < self.cursor.used and self._read_on():  # as after an unchecked seek
            chunks.forget(self._state.chunks)
            log(self._read, self.cursor.used)
        self._fill()

    @property
    def is_stuck(self) -> bool:
        """Whether the stream's error comes before the next step is complete."""
        return self._chunks.error is not None and len(self._rows) < self._size

    def next_slice(self) -> RankSlice | None:
        """This rank's rows of the next step. None if it has no more."""
        rows = self._rows[: self._size]
        return deal_rows(rows, self._layout, self._chunks.spec.rank) if rows else None

    def advance(self) -> None:
        """The next step has been made a batch."""
        cursor, count = self.cursor, min(len(self._rows), self._size)
        self.cursor = cursor._replace(
            used=cursor.used + count,
            rows=cursor.rows + count,
            batches=cursor.batches + 1,
            size=self._size,
        )
        del self._rows[:count]
        self._settle()
        self._fill()

    def after_failure(self) -> RowCursor:
        """The cursor if the loop moves on from the next step, whose rows could not be collated."""
        used = self.cursor.used + min(len(self._rows), self._size)
        return self.cursor._replace(used=used, failed=self.cursor.failed + 1, size=0)

    def state(self) -> ReaderState:
        """At the cursor. The dataset's own state is in it only if that is a new one."""
        ahead = tuple(chunk.fingerprint for chunk in islice(self._pending, self._chunks.depth))
        state, self._state = self._state, self._state._replace(saved=None)
        return state._replace(ahead=ahead, cursor=self.cursor, full_print=self._chunks.full_print)

    def _fill(self) -> None:
        depth = self._chunks.depth
        while (len(self._rows) < self._size or len(self._pending) < depth) and self._read_on():
            pass

    def _read_on(self) -> bool:
        if (chunk := self._chunks.read_raw()) is not None:
            self._add(chunk)
        return chunk is not None

    def _add(self, chunk: RawChunk) -> None:
        self._pending.append(chunk)
        self._rows += chunk.rows[max(self.cursor.used - self._read, 0) :]
        self._read += len(chunk.rows)
        self._settle()

    def _settle(self) -> None:
        """Count the chunks that are used up."""
        pending, state = self._pending, self._state
        while pending and state.past.rows + len(pending[0].rows) <= self.cursor.used:
            number, found, saved, _ = pending.popleft()
            past = state.past.then(found)
            state = state._replace(chunks=number, past=past, saved=saved or state.saved)
        self._state = state
