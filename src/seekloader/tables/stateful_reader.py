"""Reading a map-style dataset that has a `state_dict` and a `load_state_dict` of its own."""

import pickle
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.objects.values import same
from seekloader.sources.epochs import Shifts
from seekloader.tables.fetch import Draws, Fetcher
from seekloader.tables.jobs import Job
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext, Reply


class Copy(NamedTuple):
    """The state of one reader's copy of the dataset, if reading has changed it."""

    epoch: int
    """The one that it stands inside, or -1."""
    state: bytes


def snapshot(dataset: Any) -> bytes:
    return pickle.dumps(dataset.state_dict())


def same_snapshot(one: bytes, other: bytes) -> bool:
    """Equal tensors do not give equal pickles."""
    return one == other or same(pickle.loads(one), pickle.loads(other))


class StatefulFetcher(Fetcher):
    """Each reply has the dataset's state after it, unless that is as if it had never been read."""

    _saved: Copy | None = None
    _unread: bytes | None = None
    _changed = False

    def __init__(self, options: Options, draws: Draws, rank: int) -> None:
        super().__init__(options, draws)
        self._rank = rank

    def start(self, state: Copy | None) -> None:
        if self._epoch is None:  # A worker that has run before has its state already.
            self._saved, self._changed = state, state is not None

    def read(self, job: Job, port: ReadContext) -> Reply:
        reply, state = super().read(job, port), snapshot(self.dataset)
        self._changed = self._changed or not same_snapshot(state, self._unread or b"")
        return reply._replace(update=Copy(job.epoch, state) if self._changed else None)

    def enter_epoch(self, seed: int, epoch: int, shifts: Shifts) -> None:
        """In mid-epoch, `set_epoch` must not undo the saved state."""
        saved, self._saved = self._saved, None
        if saved is not None and saved.epoch != epoch:
            self.dataset.load_state_dict(pickle.loads(saved.state))
        super().enter_epoch(seed, epoch, shifts)
        if saved is not None and saved.epoch == epoch:
            self.dataset.load_state_dict(pickle.loads(saved.state))
        elif self._rng is not None and (worker := get_worker_info()) is not None:
            self._options.noise.part_saved(seed, epoch, self._rank, worker.id)
        self._unread = snapshot(self.dataset)
