"""A map-style dataset that has a `state_dict` and a `load_state_dict` of its own."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.errors import START_OVER, StateError
from seekloader.objects.copies import StandIns
from seekloader.objects.plain import from_plain, to_plain
from seekloader.objects.values import same
from seekloader.sources.epochs import Shifts
from seekloader.sources.run import Settings
from seekloader.sources.source import Draft, Offer, SourceInfo
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import Entry
from seekloader.tables.fetch import Draws, Fetcher
from seekloader.tables.jobs import Job, in_turns
from seekloader.tables.passes import FailedBatch, TablePass
from seekloader.tables.source import TableSource
from seekloader.validate import read_as, read_int, reading
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext, Reply, Result


class WorkerCopy(NamedTuple):
    """The state of one worker's copy of the dataset, if reading has changed it."""

    epoch: int
    """The one that it stands inside, or -1."""
    state: bytes


class DatasetStates(NamedTuple):
    """What reading has made of the dataset's copies. The ledger holds it."""

    workers: dict[int, WorkerCopy]
    """Those whose copy has changed."""
    turn: int = 0
    """The worker that fetches the next batch."""
    moves: bool = False
    """Whether reading has been seen to change the state."""
    main: bytes | None = None
    """The state of this process's copy, while that is being read. Else the dataset has it."""


class StatefulSource(TableSource):
    """Saves the dataset's own states with the loader's."""

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, settings: Settings) -> None:
        super().__init__(dataset, sampler, batch_sampler, settings)
        self._name = type(dataset).__name__
        self.rows.has_state = True
        self.in_workers: DatasetStates | None = None
        """What the running workers hold, if they have read no further."""

    def describe(self) -> SourceInfo:
        return super().describe()._replace(per_rank=self.run.topology.world_size > 1)

    @property
    def in_order_because(self) -> str:
        return f"{self._name} has a state of its own, so a row depends on those read before it."

    def begin(self, options: Options) -> TablePass:
        return StatefulPass(self, options)

    def shared_with_copy(self, options: Options) -> StandIns:
        shared = super().shared_with_copy(options)
        del shared[id(options.dataset)]  # Reading changes it.
        return shared

    def states_at(self, entry: Entry, place: Place) -> tuple[DatasetStates, bytes]:
        """The workers' states and this process's, for a pass that goes on from `place`."""
        copies: DatasetStates = entry.readers_at(place) or DatasetStates({})
        main = copies.main or _snapshot(self.dataset)
        if copies.workers and not (place.position or self.run.settings.persistent_workers):
            copies = DatasetStates(
                {}, moves=copies.moves
            )  # New workers copy this process's dataset.
        return copies, main

    def save(self) -> Draft:
        entry = None
        while entry is not self.run.ledger.entry:  # Another thread may be taking batches.
            entry = self.run.ledger.entry
            state = super().save().state(self)
            copies, main = self.states_at(entry, state.place)
        workers = sorted(copies.workers.items())
        record = {
            "main": to_plain(pickle.loads(main)),
            "workers": [[n, own.epoch, to_plain(pickle.loads(own.state))] for n, own in workers],
            "num_workers": self.run.settings.num_workers,
            "turn": copies.turn if state.place.position else 0,
            "moves": copies.moves,
        }
        rank, world_size = self.run.topology.rank, self.run.topology.world_size
        own = state.of_rank(rank) or {"rank": rank, "world_size": world_size}
        return Draft(state._replace(ranks=({**own, "dataset": record},)))

    def restore_torchdata(self, saved: Mapping[str, Any], lacking: Mapping[str, int]) -> None:
        super().restore_torchdata(saved, lacking)
        self.run.ledger.note(DatasetStates({}))

    def restore(self, state: State, appended: bool) -> None:
        copies, main = self._read(state)
        before = _snapshot(self.dataset)
        try:
            if main is not None:  # first, because the dataset's length may depend on it
                self._load(main)
            super().restore(state, appended)
        except Exception:
            if main is not None:
                _put_back(self.dataset, before)
            raise
        self.run.ledger.note(copies)

    def _load(self, main: Any) -> None:
        try:
            self.dataset.load_state_dict(main)
        except Exception as error:
            raise StateError(f"{self._name} refused its saved state: {error!r}") from error

    def _read(self, state: State) -> tuple[DatasetStates, Any]:
        entries = [entry for entry in state.ranks if "dataset" in entry]
        if not entries:
            return DatasetStates({}), None
        topology, then = self.run.topology, entries[0]["world_size"]
        own = state.of_rank(topology.rank) if then == topology.world_size else None
        copies, main, workers = _read_record((own or entries[0]).get("dataset"))
        of_ranks = [_read_record(entry["dataset"])[0] for entry in entries]
        alike = all(e["dataset"]["main"] == entries[0]["dataset"]["main"] for e in entries)
        if own is None and (any(each.moves for each in of_ranks) or not alike):
            if then == topology.world_size:
                raise StateError(
                    f"{self._name} has a state of its own on each rank, and this state holds that "
                    f"of rank {entries[0]['rank']} but not of rank {topology.rank}. Save "
                    "loader.state_dict() on every rank, and give each its own back; with "
                    f"torch.distributed.checkpoint, use a key for each. {START_OVER}"
                )
            apart = not alike or any(each.workers for each in of_ranks)
            self._other_layout(state, f"world size {then}", apart)
            return DatasetStates({}, moves=True), main
        if copies.moves and workers != self.run.settings.num_workers:
            self._other_layout(state, f"num_workers={workers}", bool(copies.workers))
            return DatasetStates({}, moves=True), main
        return copies, main

    def _other_layout(self, state: State, then: str, apart: bool) -> None:
        """`apart` says that the ranks or workers have states that no one state can stand for."""
        cause = f"Reading changes {self._name}'s own state, so each rank and worker has its own"
        if state.place.position:
            raise StateError(
                f"{cause}. Finish the epoch with {then}, as it was saved, and change the layout "
                f"between epochs. {START_OVER}"
            )
        if apart and self.run.settings.checks:
            raise StateError(
                f"{cause}, and those saved with {then} would be lost. Resume with {then}, or pass "
                "checks=False to have all go on from the first rank's state, less its workers'."
            )


@reading("its record of the dataset")
def _read_record(record: Any) -> tuple[DatasetStates, Any, int]:
    """The workers' states, that of the main process, and the number of workers."""
    workers = {
        read_int("a worker's number", number): WorkerCopy(
            read_int("a worker's epoch", epoch, -1), pickle.dumps(from_plain(own))
        )
        for number, epoch, own in record["workers"]
    }
    turn, moves = read_int("turn", record["turn"]), read_as("moves", record["moves"], bool)
    count = read_int("num_workers", record["num_workers"])
    return DatasetStates(workers, turn, moves), from_plain(record["main"]), count


class StatefulPass(TablePass):
    """Work is pinned to the workers, since a batch depends on its reader's past."""

    _source: StatefulSource
    _midway: bytes | None = None  # the dataset's state, if the plan begins in mid-epoch
    _after_failure: bytes | None = None

    def steps(self) -> Iterator[Offer]:
        source, entry = self._source, self._ledger.entry
        cursor = entry.progress.cursor
        copies, main = source.states_at(entry, cursor)
        if copies is not source.in_workers:
            self._run.executor.stop()
        if not _same_snapshot(main, _snapshot(source.dataset)):
            _put_back(source.dataset, main)
        source.in_workers, self._midway = None, main if cursor.position else None
        # Until the next batch, `set_epoch` may have taken the dataset away from a saved state.
        now = copies._replace(main=None if self._options.num_workers else self._midway)
        self._ledger.start_readers(now, before=copies._replace(main=main))
        return super().steps()

    def _runs_on(self) -> bool:
        return False

    def _fetch(self, jobs: Iterator[Job]) -> Iterator[Result]:
        options, run = self._options, self._run
        if not options.num_workers:
            return self._fetch_here(jobs)
        copies, midway = self._ledger.entry.readers, self._midway is not None
        states = [copies.workers.get(worker) for worker in range(options.num_workers)]
        states = [own._replace(epoch=-1) if own and not midway else own for own in states]
        plan = in_turns(jobs, options.num_workers, copies.turn * midway)
        reader = StatefulFetcher(options, self._source.draws(), run.binding.noise_rank)
        shallow = self._traversal.sampling.pace(self._dealing.layout) == "ahead"
        return run.executor.run(options, reader, plan, self._seeds(), states, shallow=shallow)

    def _fetch_here(self, jobs: Iterator[Job]) -> Iterator[Result]:
        """While the dataset is being read, the ledger has its state from before."""
        options, dataset = self._options, self._source.dataset
        reader, (seed, epoch, rank) = Fetcher(options, self._source.draws()), self._seeds()
        reader.enter_epoch(seed, epoch, self._shifts)
        if self._midway is not None:
            _put_back(dataset, self._midway)
        elif rank and options.rng is not None:
            options.noise.seed_saved(seed, epoch, rank)
        results = self._run.executor.run(options, reader, in_turns(jobs, 1), self._seeds())
        while True:
            copies, before = self._ledger.entry.readers, _snapshot(dataset)
            self._ledger.note(copies._replace(main=before))
            result = next(results)
            self._after_failure = _snapshot(dataset) if result.note else None
            moves = copies.moves or not _same_snapshot(before, _snapshot(dataset))
            yield result._replace(state=moves)

    def _readers_after(self, result: Result) -> DatasetStates:
        copies: DatasetStates = self._ledger.entry.readers
        if not self._options.num_workers:
            return copies._replace(moves=result.state, main=None)
        workers = copies.workers | ({result.worker: result.state} if result.state else {})
        after = DatasetStates(workers, result.worker + 1, copies.moves or bool(workers))
        self._source.in_workers = after if result.work.span.last else None
        return after

    def interrupt(self) -> None:
        entry = self._ledger.entry
        if (copies := entry.readers) is not None and copies.main is not None:
            _put_back(self._source.dataset, copies.main)
            self._ledger.note(copies := copies._replace(main=None))
        if entry.latest is None:  # There is no peek to undo, which would undo a repair too.
            self._ledger.start_readers(copies)
        super().interrupt()

    def _pass_failed(self, failed: FailedBatch) -> None:
        """As in torch, the dataset goes on from where the failure has left it."""
        self._ledger.note(self._readers_after(failed.result))
        if self._after_failure is not None:
            _put_back(self._source.dataset, self._after_failure)
        self._source.in_workers = None
        super()._pass_failed(failed)


class StatefulFetcher(Fetcher):
    """Each reply has the dataset's state after it, unless that is as if it had never been read."""

    _saved: WorkerCopy | None = None
    _unread: bytes | None = None
    _changed = False

    def __init__(self, options: Options, draws: Draws, rank: int) -> None:
        super().__init__(options, draws)
        self._rank = rank

    def start(self, state: WorkerCopy | None) -> None:
        if self._epoch is None:  # A worker that has run before has its state already.
            self._saved, self._changed = state, state is not None

    def read(self, job: Job, port: ReadContext) -> Reply:
        reply, state = super().read(job, port), _snapshot(self.dataset)
        self._changed = self._changed or not _same_snapshot(state, self._unread or b"")
        return reply._replace(update=WorkerCopy(job.epoch, state) if self._changed else None)

    def enter_epoch(self, seed: int, epoch: int, shifts: Shifts) -> None:
        """In mid-epoch, `set_epoch` must not undo the saved state."""
        saved, self._saved = self._saved, None
        if saved is not None and saved.epoch != epoch:
            _put_back(self.dataset, saved.state)
        super().enter_epoch(seed, epoch, shifts)
        if saved is not None and saved.epoch == epoch:
            _put_back(self.dataset, saved.state)
        elif self._rng is not None and (worker := get_worker_info()) is not None:
            self._options.noise.seed_saved(seed, epoch, self._rank, worker.id)
        self._unread = _snapshot(self.dataset)


def _snapshot(dataset: Any) -> bytes:
    return pickle.dumps(dataset.state_dict())


def _same_snapshot(one: bytes, other: bytes) -> bool:
    """Equal tensors do not give equal pickles."""
    return one == other or same(pickle.loads(one), pickle.loads(other))


def _put_back(dataset: Any, state: bytes) -> None:
    dataset.load_state_dict(pickle.loads(state))
