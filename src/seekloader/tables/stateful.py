"""The source that saves a map-style dataset's own state with the loader's."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seekloader.errors import START_OVER, StateError, damaged
from seekloader.objects.plain import from_plain, to_plain
from seekloader.sources.run import Settings
from seekloader.sources.source import Draft, Offer, SourceInfo
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import Entry
from seekloader.tables.fetch import Fetcher
from seekloader.tables.jobs import Job, in_turns
from seekloader.tables.source import Failed, TableSource
from seekloader.tables.stateful_reader import (
    Copy,
    StatefulFetcher,
    same_snapshot,
    snapshot,
)
from seekloader.workers.options import Options
from seekloader.workers.reader import Result


class Copies(NamedTuple):
    """What reading has made of the dataset's copies. The ledger holds it."""

    workers: dict[int, Copy]
    """Those whose copy has changed."""
    turn: int = 0
    """The worker that fetches the next batch."""
    moves: bool = False
    """Whether reading has been seen to change the state."""
    main: bytes | None = None
    """The state of this process's copy, while that is being read. Else the dataset has it."""


class StatefulSource(TableSource):
    """Work is pinned to the workers, since a batch depends on its reader's past."""

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, settings: Settings) -> None:
        super().__init__(dataset, sampler, batch_sampler, settings)
        self._name = type(dataset).__name__
        self._persistent = settings.persistent_workers
        self._before_peek: tuple[Place, Copies] | None = None
        self._workers_hold: Copies | None = None  # if they have read no further
        self._midway: bytes | None = None
        self._after_failure: bytes | None = None  # the state of this process's copy
        self._rows.has_state = True

    def describe(self) -> SourceInfo:
        return super().describe()._replace(per_rank=self.run.topology.world_size > 1)

    @property
    def _in_order_because(self) -> str:
        return f"{self._name} has a state of its own, so a row depends on those read before it."

    def _steps(self, options: Options) -> Iterator[Offer]:
        progress = (entry := self.run.ledger.entry).progress
        copies, main = self._at(entry, progress.cursor)
        if copies is not self._workers_hold:
            self.run.executor.stop()
        if not same_snapshot(main, snapshot(self._dataset)):
            self._dataset.load_state_dict(pickle.loads(main))
        peek = (progress.cursor, copies._replace(main=main))
        self._before_peek, self._workers_hold = peek if progress.peeking else None, None
        self._midway = main if progress.cursor.position else None
        # Until the next batch, `set_epoch` may have taken the dataset away from a saved state.
        self._note(copies._replace(main=None if options.num_workers else self._midway))
        return super()._steps(options)

    def shared_with_copy(self, options: Options) -> dict[int, Any]:
        shared = super().shared_with_copy(options)
        del shared[id(options.dataset)]  # Reading changes it.
        return shared

    def _runs_on(self, options: Options) -> bool:
        return False

    def _run(self, options: Options, jobs: Iterator[Job]) -> Iterator[Result]:
        if not options.num_workers:
            return self._run_here(options, jobs)
        copies, midway = self.run.ledger.entry.readers, self._midway is not None
        states = [copies.workers.get(worker) for worker in range(options.num_workers)]
        states = [own._replace(epoch=-1) if own and not midway else own for own in states]
        plan = in_turns(jobs, options.num_workers, copies.turn * midway)
        reader = StatefulFetcher(options, self._draws(), self.run.binding.noise_rank)
        pace = self.tracker.sampling.pace(self._dealing.layout)
        return self.run.executor.run(
            options, reader, plan, self._seeds(), states, shallow=pace == "ahead"
        )

    def _run_here(self, options: Options, jobs: Iterator[Job]) -> Iterator[Result]:
        """While the dataset is being read, the ledger has its state from before."""
        reader, dataset = Fetcher(options, self._draws()), self._dataset
        seed, epoch, rank = self._seeds()
        reader.enter_epoch(seed, epoch, self._shifts)
        if self._midway is not None:
            dataset.load_state_dict(pickle.loads(self._midway))
        elif rank and options.rng is not None:
            options.noise.part_saved(seed, epoch, rank)
        results = self.run.executor.run(options, reader, in_turns(jobs, 1), self._seeds())
        while True:
            copies, before = self.run.ledger.entry.readers, snapshot(dataset)
            self._note(copies._replace(main=before))
            result = next(results)
            self._after_failure = snapshot(dataset) if result.note else None
            yield result._replace(
                state=copies.moves or not same_snapshot(before, snapshot(dataset))
            )

    def interrupt(self) -> None:
        copies = self.run.ledger.entry.readers
        if copies is not None and copies.main is not None:
            self._dataset.load_state_dict(pickle.loads(copies.main))
            self._note(copies._replace(main=None))
        super().interrupt()

    def _pass_failed(self, failed: Failed) -> None:
        """As in torch, the dataset goes on from where the failure has left it."""
        copies = self._readers_after(failed.result)
        if type(failed.result.state) is bool and self._after_failure is not None:
            self._dataset.load_state_dict(pickle.loads(self._after_failure))
        self._workers_hold = None
        self._note(copies)
        super()._pass_failed(failed)

    def _readers_after(self, result: Result) -> Copies:
        copies: Copies = self.run.ledger.entry.readers
        if type(result.state) is bool:
            return copies._replace(moves=result.state, main=None)
        workers = (
            {**copies.workers, result.worker: result.state} if result.state else copies.workers
        )
        after = Copies(workers, result.worker + 1, copies.moves or bool(workers))
        self._workers_hold = after if result.work.span.last else None
        return after

    def _note(self, copies: Copies) -> None:
        self.run.ledger.note(copies)

    def _at(self, entry: Entry, place: Place) -> tuple[Copies, bytes]:
        """The workers' states and this process's, for a pass that goes on from `place`."""
        copies, peek = entry.readers or Copies({}), self._before_peek
        if peek is not None and peek[0][:3] == place[:3] and entry.latest is not None:
            copies = peek[1]
        elif not (place.position or self._persistent) and copies.workers:
            copies = Copies({}, moves=copies.moves)  # New workers copy this process's dataset.
        return copies, copies.main or snapshot(self._dataset)

    def save(self) -> Draft:
        entry = None
        while entry is not self.run.ledger.entry:  # Another thread may be taking batches.
            entry = self.run.ledger.entry
            state = super().save().state(self)
            copies, main = self._at(entry, state.place)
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
        self._before_peek = None
        self._note(Copies({}))

    def restore(self, state: State, appended: bool) -> None:
        copies, main = self._read(state)
        before = snapshot(self._dataset)
        try:
            if main is not None:  # first, because the dataset's length may depend on it
                self._load(main)
            super().restore(state, appended)
        except Exception:
            if main is not None:
                self._dataset.load_state_dict(pickle.loads(before))
            raise
        self._before_peek = None
        self._note(copies)

    def _load(self, main: Any) -> None:
        try:
            self._dataset.load_state_dict(main)
        except Exception as error:
            raise StateError(f"{self._name} refused its saved state: {error!r}") from error

    def _read(self, state: State) -> tuple[Copies, Any]:
        entries = [entry for entry in state.ranks if "dataset" in entry]
        if not entries:
            return Copies({}), None
        topology, then = self.run.topology, entries[0]["world_size"]
        own = state.of_rank(topology.rank) if then == topology.world_size else None
        copies, main, workers = _read_record((own or entries[0]).get("dataset"))
        records = [_read_record(entry["dataset"]) for entry in entries]
        alike = all(e["dataset"]["main"] == entries[0]["dataset"]["main"] for e in entries)
        if own is None and (any(record[0].moves for record in records) or not alike):
            if then == topology.world_size:
                raise StateError(
                    f"{self._name} has a state of its own on each rank, and this state holds that "
                    f"of rank {entries[0]['rank']} but not of rank {topology.rank}. Save "
                    "loader.state_dict() on every rank, and give each its own back; with "
                    f"torch.distributed.checkpoint, use a key for each. {START_OVER}"
                )
            apart = not alike or any(record[0].workers for record in records)
            self._other_layout(state, f"world size {then}", apart)
            return Copies({}, moves=True), main
        if copies.moves and workers != self.run.settings.num_workers:
            self._other_layout(state, f"num_workers={workers}", bool(copies.workers))
            return Copies({}, moves=True), main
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


def _read_record(record: Any) -> tuple[Copies, Any, int]:
    try:
        workers = {
            int(number): Copy(int(epoch), pickle.dumps(from_plain(own)))
            for number, epoch, own in record["workers"]
        }
        copies = Copies(workers, int(record["turn"]), moves=bool(record["moves"]))
        return copies, from_plain(record["main"]), int(record["num_workers"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise damaged("its record of the dataset cannot be read") from error
