"""`max_errors` for a sharded stream: what has been passed over, and finding what kills a worker."""

import logging
import os
import struct
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from mmap import mmap
from typing import Any, NamedTuple
from zlib import crc32

from torch.utils.data import get_worker_info

from seekloader.state.history import Place
from seekloader.validate import read_ints
from seekloader.workers.failures import Portable, over_budget

logger = logging.getLogger("seekloader")

_RECORD = struct.Struct("4q")
_IDLE, _READING, _TAKING = range(3)
_KILLS = (
    "Every DataLoader worker that came to this place has died or timed out there. Repair the shard "
    "or leave it out, or pass max_errors to go on without what fails"
)


class Fault(NamedTuple):
    """An error that `max_errors` may let pass."""

    what: str
    """That which is passed over. One thing always has the same words."""
    error: Any
    shortens: bool = False
    """Whether the lane's later samples move up."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Fault, (self.what, Portable(self.error), self.shortens)


class FaultLog:
    """`max_errors`: the samples and rests of shards that one rank has passed over in an epoch.

    Each thing counts once, however often a look, an error or a resume has it read.
    """

    def __init__(self, epoch: int | None = None, entries: Sequence[dict[str, Any]] = ()) -> None:
        passed = (read_ints("passed", entry.get("passed", ())) for entry in entries)
        self._epoch, self._passed = epoch, frozenset[int]().union(*passed)

    def count(self, epoch: int) -> int:
        return len(self._passed) if epoch == self._epoch else 0

    def add(self, faults: list[Fault], place: Place, limit: int, max_errors: int) -> None:
        """Raise at the first fault beyond `limit`."""
        if place.epoch != self._epoch:
            self._epoch, self._passed = place.epoch, frozenset()
        for what, error, _ in faults:
            if (digest := crc32(what.encode(errors="backslashreplace"))) in self._passed:
                continue
            if len(self._passed) >= limit:
                raise over_budget(error, max_errors) if max_errors else error
            self._passed |= {digest}
            logger.warning(
                "Passed over %s at step %d (%d of max_errors=%d): %s: %s",
                *(what, place.step, len(self._passed), max_errors, type(error).__name__, error),
            )

    def saved(self, epoch: int) -> dict[str, Any]:
        """For this rank's entry of a state."""
        return {"passed": sorted(self._passed)} if self.count(epoch) else {}


class Crashes(NamedTuple):
    """What the workers are told of the deaths of their predecessors."""

    fatal: frozenset[tuple[int, ...]] = frozenset()
    """The places at which to raise in place of dying: a stage, a source, a shard and a row."""
    path: str | None = None
    """The file in which each worker is to note where it is, while such a place is being sought."""


class CrashSearch:
    """A worker reads many shards at once, so its death names none. It is sent there once more."""

    def __init__(self) -> None:
        self.crashes = Crashes()

    def go_on(self, worker: int, workers: int) -> bool:
        """One piece of work has killed several workers. Returns whether to ask for it again."""
        fatal, path = self.crashes
        if path is None:
            handle, path = tempfile.mkstemp(prefix="seekloader-")
            self._remove = weakref.finalize(self, _remove, path, os.getpid())
            with open(handle, "wb") as file:
                file.write(bytes(_RECORD.size * workers))
            self.crashes = Crashes(fatal, path)
            return True
        with open(path, "rb") as file:
            place = _RECORD.unpack_from(file.read(), _RECORD.size * worker)
        self._remove()
        is_new = place[0] != _IDLE and place not in fatal
        self.crashes = Crashes(fatal | {place} if is_new else fatal)
        return is_new


class CrashTrace:
    """A worker's side of the search, for one source. Each call comes before the user's code."""

    def __init__(self, crashes: Crashes, source: int) -> None:
        self._crashes, self._source = crashes, source

    def reading(self, shard: int, row: int) -> None:
        self._enter(_READING, shard, row)

    def taking(self, shard: int, row: int) -> None:
        self._enter(_TAKING, shard, row)

    def leave(self) -> None:
        self._enter(_IDLE, 0, 0)

    def rows(self, shard: int, samples: Iterator[Any]) -> Iterator[Any]:
        for row in count():
            self.reading(shard, row)
            try:
                yield next(samples)
            except StopIteration:
                return

    @cached_property
    def _file(self) -> tuple[mmap, int] | None:
        if self._crashes.path is None or (worker := get_worker_info()) is None:
            return None
        with open(self._crashes.path, "r+b") as file:
            return mmap(file.fileno(), 0), _RECORD.size * worker.id

    def _enter(self, stage: int, shard: int, row: int) -> None:
        if (place := (stage, self._source, shard, row)) in self._crashes.fatal:
            raise RuntimeError(_KILLS)
        if self._file is not None:
            _RECORD.pack_into(*self._file, *place)


def _remove(path: str, pid: int) -> None:
    if os.getpid() == pid:  # A forked worker has the finalizer too.
        with suppress(OSError):
            os.remove(path)
